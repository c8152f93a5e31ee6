// What kernels and models both need. Each kernel parses this, so it includes next to nothing.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define SIMULATOR_EXPORT extern "C" __attribute__((visibility("default")))

namespace simulator {

// A kernel argument of any type.
struct Argument {
  uint64_t bits;

  template <typename T>
  operator T() const {
    return *reinterpret_cast<const T*>(&bits);
  }
};

enum class Access { kRead, kWrite, kAtomic };

enum class Rounding { kNearestEven, kNearestAway, kFloor, kCeil, kTruncate, kOdd };

}  // namespace simulator
