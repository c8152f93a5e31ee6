// AscendC's keywords, and the calls that instrument.py adds to generated source.
#pragma once

#include "interface.h"

#define __NPU_ARCH__ 3510
#define __aicore__
#define __global__
#define __gm__
#define __launch_bounds__(threads)
#define __schedmode__(mode)
#define __simd_callee__
#define __simd_vf__
#define __simt_callee__
#define __SIMT_DEVICE_FUNCTIONS_DECL__
#define __simt_vf__
#define __ubuf__
#define __vector__

namespace ascend_sim {

extern int source_line;
extern int64_t block_idx;

uint8_t* ub_base();
[[noreturn]] void assertion_failed(const char* message);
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

}  // namespace ascend_sim

using namespace ascend_sim;
