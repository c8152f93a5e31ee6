// Loads, stores and atomics that are given an address. A hint for the caches or an order of memory changes nothing.
#pragma once

#include "cuda_sim/arithmetic.h"

namespace cuda_sim {

// Whether an address lies in the running thread's own arrays.
bool is_local(const void* address);

void note_poll(const void* address);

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

template <typename T, typename Operation>
T update(T* address, T value, Operation operation) {
  check(Access::kAtomic, address, sizeof(T), nullptr);
  const T old = *address;
  *address = operation(old, value);
  return old;
}

// The addends are given as a vector or by their address. Those in fp32 may be added to 16-bit floats.
template <typename Result, int kCount, typename T, typename Addends>
Result add_vector(T* address, Addends addends) {
  struct Floats {
    float values[kCount];
  };
  struct Own {
    T values[kCount];
  };
  const auto add = [address](const auto& vector) {
    check(Access::kAtomic, address, sizeof(Own), nullptr);
    const Result old = *(Result*)address;
    for (int i = 0; i < kCount; ++i) address[i] = address[i] + T(vector.values[i]);
    return old;
  };
  if constexpr (requires { *addends; }) {
    return sizeof *addends == 4 ? add(load<Floats>(addends)) : add(load<Own>(addends));
  } else if constexpr (sizeof addends == sizeof(Floats)) {
    return add(__builtin_bit_cast(Floats, addends));
  } else {
    return add(__builtin_bit_cast(Own, addends));
  }
}

}  // namespace cuda_sim

#define CUDA_SIM_ATOMIC(Name, result)                                            \
  template <typename T, typename U>                                              \
  T Atomic##Name##Ret(T* address, U value, int order = 0) {                      \
    return cuda_sim::update(address, T(value), [](T a, T b) { return result; }); \
  }                                                                              \
  template <typename T, typename U>                                              \
  void Atomic##Name(T* address, U value, int order = 0) {                        \
    Atomic##Name##Ret(address, value);                                           \
  }

CUDA_SIM_ATOMIC(Add, a + b)
CUDA_SIM_ATOMIC(Max, max(a, b))
CUDA_SIM_ATOMIC(Min, min(a, b))
CUDA_SIM_ATOMIC(Or, a | b)
CUDA_SIM_ATOMIC(Store, b)

template <typename T>
T AtomicLoad(const T* address, int order) {
  cuda_sim::note_poll(address);
  return cuda_sim::update((T*)address, T(), [](T old, T) { return old; });
}

template <typename T, typename Addends>
auto AtomicAddx2Ret(T* address, Addends addends, int order = 0) {
  if constexpr (sizeof(T) == 4) {
    return cuda_sim::add_vector<float2, 2>(address, addends);
  } else {
    return cuda_sim::add_vector<cuda_sim::Two<T>, 2>(address, addends);
  }
}

template <typename T, typename Addends>
auto AtomicAddx4Ret(T* address, Addends addends, int order = 0) {
  if constexpr (sizeof(T) == 4) {
    return cuda_sim::add_vector<float4, 4>(address, addends);
  } else {
    return cuda_sim::add_vector<uint2, 4>(address, addends);
  }
}

#define AtomicAddx2 AtomicAddx2Ret
#define AtomicAddx4 AtomicAddx4Ret

template <typename T>
T __ldg(const T* address) {
  return cuda_sim::load<T>(address);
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
