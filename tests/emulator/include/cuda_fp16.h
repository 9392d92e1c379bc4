#pragma once

struct __half {
#if defined(__aarch64__)
  __fp16 value;
#else
  _Float16 value;
#endif

  __half() = default;
  explicit __half(float x) : value(x) {}
  explicit operator float() const { return value; }
};
