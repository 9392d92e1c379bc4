// Coroutines that switch without a system call.
#pragma once

#include <cstddef>

namespace emulator {

class Fibre {
 public:
  // The fibre of the calling thread.
  Fibre() = default;
  // A fibre with a stack of its own. `entry` must not return.
  explicit Fibre(void (*entry)());

  // Suspends this fibre, which is running, and resumes the other.
  void switch_to(Fibre& other);

  // Abandons a suspended fibre's frames, so that it next runs from its entry.
  void restart();

 private:
  static void start();
  void arrive(void* sanitizer_state);

  void (*entry_)() = nullptr;
  bool started_ = true;
  void* resume_point_[5];
  const void* stack_ = nullptr;
  size_t stack_bytes_ = 0;
};

}  // namespace emulator
