// Loads and stores that are given an address. A hint for the caches changes nothing.
#pragma once

#include "cuda_sim/arithmetic.h"

namespace cuda_sim {

// Whether an address lies in the running thread's own arrays.
bool is_local(const void* address);

template <typename T>
T load(const void* address) {
  if (!is_local(address)) check(Access::kRead, address, sizeof(T), nullptr);
  return *(const T*)address;
}

template <typename T>
void store(void* address, T value) {
  if (!is_local(address)) check(Access::kWrite, address, sizeof(T), &value);
  *(T*)address = value;
}

}  // namespace cuda_sim

template <typename T>
T __ldg(const T* address) {
  return cuda_sim::load<T>(address);
}

// Adds the products of four pairs of signed bytes.
template <typename T>
void DP4A(const void* a, const void* b, T* sum) {
  const char4 x = cuda_sim::load<char4>(a), y = cuda_sim::load<char4>(b);
  cuda_sim::store<T>(sum, cuda_sim::load<T>(sum) + x.x * y.x + x.y * y.y + x.z * y.z + x.w * y.w);
}

namespace tl {

// clang-format off
#define CUDA_SIM_ACCESSES(bits, T) \
  inline T load_global_##bits(const void* address) { return cuda_sim::load<T>(address); } \
  inline T load_shared_##bits(const void* address) { return cuda_sim::load<T>(address); } \
  inline void store_global_##bits(void* address, T value) { cuda_sim::store(address, value); } \
  inline void store_shared_##bits(void* address, T value) { cuda_sim::store(address, value); } \
  inline T load_global_##bits##_conditional(const void* at, bool does) { return does ? cuda_sim::load<T>(at) : T{}; } \
  inline void store_global_##bits##_conditional(void* at, T value, bool does) { if (does) cuda_sim::store(at, value); }

CUDA_SIM_ACCESSES(32, uint)
CUDA_SIM_ACCESSES(64, uint2)
CUDA_SIM_ACCESSES(128, uint4)

template <bool kIsGlobal> void prefetch_l1(const void*) {}
template <int kPriority, bool kIsGlobal> void prefetch_l2(const void*) {}
inline void prefetchu_l1(const void*) {}
// clang-format on

// As before sm_100, in two halves.
template <typename T>
T load_global_256_conditional(const T* address, bool does) {
  const cuda_sim::Buffer buffer = cuda_sim::buffer_of(address);
  T value = {};
  for (int i = 0; does && i < 2; ++i) ((uint4*)&value)[i] = cuda_sim::read(buffer, ((const uint4*)address)[i]);
  return value;
}

template <typename T>
void store_global_256_conditional(void* address, const T& value, bool does) {
  const cuda_sim::Buffer buffer = cuda_sim::buffer_of(address);
  for (int i = 0; does && i < 2; ++i) cuda_sim::write(buffer, ((uint4*)address)[i]) = ((const uint4*)&value)[i];
}

template <typename T>
T load_global_256(const T* address) {
  return load_global_256_conditional(address, true);
}

template <typename T>
void store_global_256(void* address, const T& value) {
  store_global_256_conditional(address, value, true);
}

template <typename T>
int count_true(const T* values, int length) {
  int count = 0;
  for (int i = 0; i < length; ++i) count += bool(cuda_sim::load<T>(values + i));
  return count;
}

template <typename T>
bool Any(const T* values, int length) {
  return count_true(values, length) > 0;
}

template <typename T>
bool All(const T* values, int length) {
  return count_true(values, length) == length;
}

}  // namespace tl
