// CUDA's keywords, and the calls that instrument.py adds to generated source.
#pragma once

#include "interface.h"

#define __align__(bytes)
#define __global__
#define __launch_bounds__(...)

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;

namespace cuda_sim {

using simulator::Access;

struct Index {
  uint x, y, z;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;
extern int source_line;

void* dynamic_shared();
void* static_shared(int line, size_t bytes);

[[noreturn]] void assertion_failed(const char* message);
[[noreturn]] void outside_array(const char* name, ptrdiff_t offset, size_t bytes);

// Checks an access to global or shared memory, through the pointer `name` whose value is `base`. A write has a `value`.
void check(Access access, const char* name, const void* base, const void* address, size_t bytes, const void* value);

// The target of an assignment through a pointer.
template <typename T>
struct Store {
  const char* name;
  const void* base;
  T& element;

  void operator=(const T& value) {
    check(Access::kWrite, name, base, &element, sizeof(T), &value);
    element = value;
  }
};

template <typename T>
inline constexpr bool kIsArray = false;
template <typename T, size_t kLength>
inline constexpr bool kIsArray<T[kLength]> = true;

// A thread's array starts with values that spoil a result: NaN, or integers that are huge and negative by turns.
template <typename T, size_t kLength>
void poison(T (&array)[kLength]) {
  __builtin_memset(array, 0xff, sizeof array);
  if constexpr (requires(T value) { value << 1; }) {
    for (size_t i = 0; i < kLength; ++i) __builtin_memset(array + i, (threadIdx.x + i) % 2 ? 0x81 : 0x7e, sizeof(T));
  }
}

// An array is a thread's own, and has only its bounds checked.
template <typename Base, typename T>
T& read(const char* name, Base& base, T& element) {
  if constexpr (kIsArray<Base>) {
    const ptrdiff_t offset = (const char*)&element - (const char*)base;
    if (offset < 0 || offset + sizeof(T) > sizeof base) outside_array(name, offset, sizeof base);
  } else {
    check(Access::kRead, name, base, &element, sizeof(T), nullptr);
  }
  return element;
}

template <typename Base, typename T>
decltype(auto) write(const char* name, Base& base, T& element) {
  if constexpr (kIsArray<Base>) {
    return read(name, base, element);
  } else {
    return Store<T>{name, base, element};
  }
}

}  // namespace cuda_sim

using cuda_sim::blockDim, cuda_sim::blockIdx, cuda_sim::gridDim, cuda_sim::threadIdx;

inline void device_assert_with_msg(bool holds, const char* message) {
  if (!holds) cuda_sim::assertion_failed(message);
}

inline void device_assert(bool holds) { device_assert_with_msg(holds, "a device assertion failed"); }
