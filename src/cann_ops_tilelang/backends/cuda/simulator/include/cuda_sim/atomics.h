// Atomics on global and shared memory.
#pragma once

#include "cuda_sim/accesses.h"

namespace cuda_sim {

template <typename T, typename Operation>
T update(T* address, T value, int order, Operation operation) {
  check_atomic(Atomic::kUpdate, address, sizeof(T), order);
  const T old = *address;
  *address = operation(old, value);
  return old;
}

// The addends are given as a vector or by their address. Those in fp32 may be added to 16-bit floats.
template <typename Result, int kCount, typename T, typename Addends>
Result add_vector(T* address, Addends addends, int order) {
  struct Floats {
    float values[kCount];
  };
  struct Own {
    T values[kCount];
  };
  const auto add = [address, order](const auto& vector) {
    check_atomic(Atomic::kUpdate, address, sizeof(Own), order);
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

#define CUDA_SIM_ATOMIC(Name, result)                                                   \
  template <typename T, typename U>                                                     \
  T Atomic##Name##Ret(T* address, U value, int order = 0) {                             \
    return cuda_sim::update(address, T(value), order, [](T a, T b) { return result; }); \
  }                                                                                     \
  template <typename T, typename U>                                                     \
  void Atomic##Name(T* address, U value, int order = 0) {                               \
    Atomic##Name##Ret(address, value, order);                                           \
  }

CUDA_SIM_ATOMIC(Add, a + b)
CUDA_SIM_ATOMIC(Max, max(a, b))
CUDA_SIM_ATOMIC(Min, min(a, b))
CUDA_SIM_ATOMIC(Or, a | b)

template <typename T, typename U>
void AtomicStore(T* address, U value, int order) {
  cuda_sim::check_atomic(cuda_sim::Atomic::kStore, address, sizeof(T), order);
  *address = T(value);
}

template <typename T>
T AtomicLoad(const T* address, int order) {
  cuda_sim::check_atomic(cuda_sim::Atomic::kLoad, address, sizeof(T), order);
  return *address;
}

template <typename T, typename Addends>
auto AtomicAddx2Ret(T* address, Addends addends, int order = 0) {
  if constexpr (sizeof(T) == 4) {
    return cuda_sim::add_vector<float2, 2>(address, addends, order);
  } else {
    return cuda_sim::add_vector<cuda_sim::Two<T>, 2>(address, addends, order);
  }
}

template <typename T, typename Addends>
auto AtomicAddx4Ret(T* address, Addends addends, int order = 0) {
  if constexpr (sizeof(T) == 4) {
    return cuda_sim::add_vector<float4, 4>(address, addends, order);
  } else {
    return cuda_sim::add_vector<uint2, 4>(address, addends, order);
  }
}

#define AtomicAddx2 AtomicAddx2Ret
#define AtomicAddx4 AtomicAddx4Ret
