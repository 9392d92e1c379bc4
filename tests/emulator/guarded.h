// Memory full of NaN that ends where an unreadable page begins.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <new>

namespace emulator {

class Guarded {
 public:
  // The size is rounded up to the alignment.
  Guarded(size_t bytes, size_t alignment)
      : bytes_((bytes + alignment - 1) / alignment * alignment) {
    const size_t page = getpagesize(), usable = (bytes_ + page - 1) / page * page;
    mapped_ = usable + page;
    base_ = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    data_ = static_cast<char*>(base_) + usable - bytes_;
    mprotect(data_ + bytes_, page, PROT_NONE);
    poison();
  }
  Guarded(const Guarded&) = delete;
  ~Guarded() { munmap(base_, mapped_); }

  void poison() { std::memset(data_, 0xff, bytes_); }
  char* data() const { return data_; }
  bool holds(const void* address) const { return address >= data_ && address < data_ + bytes_; }

 private:
  size_t bytes_, mapped_;
  void* base_;
  char* data_;
};

}  // namespace emulator
