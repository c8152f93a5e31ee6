// AscendC's keywords, and the calls that instrument.py adds to generated source.
#pragma once

#include "interface.h"

#define __NPU_ARCH__ 3510
#define __aicore__
#define __ca__
#define __cb__
#define __cbuf__
#define __cc__
#define __cube__
#define __global__
#define __gm__
#define __launch_bounds__(threads)
#define __mix__(cubes, vector_cores)
#define __schedmode__(mode)
#define __simd_callee__
#define __simd_vf__
#define __simt_callee__
#define __SIMT_DEVICE_FUNCTIONS_DECL__
#define __simt_vf__
#define __ssbuf__
#define __ubuf__
#define __vector__
#define ASC_IS_AIC (ascend_sim::is_on_cube())
#define ASC_IS_AIV (!ascend_sim::is_on_cube())

namespace ascend_sim {

extern int source_line;
extern int64_t block_idx;

bool is_on_cube();
uint8_t* ub_base();
uint8_t* ssbuf_base();
[[noreturn]] void assertion_failed(const char* message);
[[noreturn]] void left_local_array(const char* name, ptrdiff_t index, size_t size);
[[noreturn]] void unmodelled(const char* what);

// While one of these lives, the core runs on its vector pipe.
struct VectorFunction {
  VectorFunction();
  ~VectorFunction();
};

// While one of these lives, loads and stores are known to use the register `variable`.
struct NamedRegister {
  explicit NamedRegister(const void* variable);
  ~NamedRegister();
};

using simulator::Access, simulator::Argument;

void check_ub_element(Access access, const void* address, size_t bytes, size_t alignment);
void check_gm_element(Access access, const void* address, size_t bytes, size_t alignment);
void check_ss_element(Access access, const void* address, size_t bytes);

// Makes a float that was never assigned NaN.
inline void poison(void* variable, size_t bytes) { __builtin_memset(variable, 0xff, bytes); }

bool is_poison(auto value) {
  const uint64_t poisoned = -1;
  return value != value && !__builtin_memcmp(&value, &poisoned, sizeof value);
}

template <typename T>
T& read_ubuf(T& element) {
  check_ub_element(Access::kRead, &element, sizeof(T), alignof(T));
  return element;
}

template <typename T>
T& write_ubuf(T& element) {
  check_ub_element(Access::kWrite, &element, sizeof(T), alignof(T));
  return element;
}

template <typename T>
T& read_gm(T& element) {
  check_gm_element(Access::kRead, &element, sizeof(T), alignof(T));
  return element;
}

template <typename T>
T& write_gm(T& element) {
  check_gm_element(Access::kWrite, &element, sizeof(T), alignof(T));
  return element;
}

template <typename T>
T& read_ssbuf(volatile T& element) {
  check_ss_element(Access::kRead, const_cast<T*>(&element), sizeof(T));
  return const_cast<T&>(element);
}

template <typename T>
T& write_ssbuf(volatile T& element) {
  check_ss_element(Access::kWrite, const_cast<T*>(&element), sizeof(T));
  return const_cast<T&>(element);
}

// The array is on the host's stack, so an access beyond it could end the process.
template <typename Element, size_t kSize, typename T>
T& in_local_array(const Element (&array)[kSize], const char* name, T& part) {
  const ptrdiff_t index = reinterpret_cast<const Element*>(&part) - array;
  if (index < 0 || index * sizeof(Element) + sizeof(T) > sizeof array) left_local_array(name, index, kSize);
  return part;
}

template <typename T>
T& access_cube(T&) {
  unmodelled("a scalar access to L1 or an L0");
}

}  // namespace ascend_sim

using namespace ascend_sim;
