// CUDA's keywords, and the calls that instrument.py adds to generated source.
#pragma once

#include "interface.h"

#define __align__(alignment)
#define __constant__
#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __host__
#define __launch_bounds__(...)
#define __noinline__
#define TL_DEVICE inline

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;

namespace cuda_sim {

using simulator::Access, simulator::Rounding;

struct Index {
  uint x, y, z;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;
extern int source_line;

void* dynamic_shared();
void* static_shared(int line, size_t bytes, size_t alignment);

[[noreturn]] void assertion_failed(const char* message);

// A pointer or an array, as the kernel's source names it.
struct Buffer {
  const char* name;
  const void* base;
  int element_bytes;
  int bytes = 0;  // of a buffer that shares dynamic shared memory with others

  bool operator==(const Buffer&) const = default;
};

// Checks an access to global or shared memory. A write has a `value`.
void check(Access access, const Buffer& buffer, const void* address, size_t bytes, const void* value);

// The same for an instruction that was given only the address.
void check(Access access, const void* address, size_t bytes, const void* value);

enum class Atomic { kLoad, kStore, kUpdate };

// The same for an atomic. Its `order` is a value of cuda::memory_order.
void check_atomic(Atomic kind, const void* address, size_t bytes, int order);

[[noreturn]] void outside_array(Access access, const Buffer& array, const void* address, size_t length);

// Whether a product is writing some of this thread's registers.
extern bool has_busy_registers;
void require_idle_register(Access access, const Buffer& array, const void* address);

void take_address(const Buffer& buffer, const void* address);

// The buffer that the kernel's source last took `address` from, or else the memory that holds it.
Buffer buffer_of(const void* address);

// `buffer << address` is the address. The instruction that gets it can then tell its buffer.
template <typename T>
T* operator<<(const Buffer& buffer, T* address) {
  take_address(buffer, address);
  return address;
}

// The target of an assignment through a pointer.
template <typename T>
struct Store {
  Buffer buffer;
  T& element;

  void operator=(const T& value) {
    check(Access::kWrite, buffer, &element, sizeof(T), &value);
    element = value;
  }
};

template <typename T>
T& read(const Buffer& buffer, T& element) {
  check(Access::kRead, buffer, &element, sizeof(T), nullptr);
  return element;
}

template <typename T>
Store<T> write(const Buffer& buffer, T& element) {
  return {buffer, element};
}

// An array is a thread's own, so no other thread races for it.
template <typename Element, size_t kLength, typename T>
T& own(Access access, const char* name, Element (&array)[kLength], T& element) {
  const ptrdiff_t offset = (const char*)&element - (const char*)array;
  if (offset < 0 || offset + sizeof(T) > sizeof array) {
    outside_array(access, {name, array, sizeof(Element)}, &element, kLength);
  }
  if (has_busy_registers) require_idle_register(access, {name, array, sizeof(Element)}, &element);
  return element;
}

// A thread's array starts with values that spoil a result: NaN, or integers that are huge and negative by turns.
template <typename T, size_t kLength>
void poison(T (&array)[kLength]) {
  static_assert(sizeof array <= 64 << 10, "an array of more than 64 KiB in one thread is not modelled");
  __builtin_memset(array, 0xff, sizeof array);
  if constexpr (requires(T value) { value << 1; }) {
    for (size_t i = 0; i < kLength; ++i) __builtin_memset(array + i, (threadIdx.x + i) % 2 ? 0x81 : 0x7e, sizeof(T));
  }
}

}  // namespace cuda_sim

using dim3 = cuda_sim::Index;
using cuda_sim::blockDim, cuda_sim::blockIdx, cuda_sim::gridDim, cuda_sim::threadIdx;

inline void device_assert_with_msg(bool holds, const char* message) {
  if (!holds) cuda_sim::assertion_failed(message);
}

inline void device_assert(bool holds) { device_assert_with_msg(holds, ""); }
