// T.print, in the format that a GPU gives it.
#pragma once

#include "cuda_sim/types.h"

extern "C" int printf(const char* format, ...);

namespace cuda_sim {

inline void print_place(const char* message) {
  printf("msg='%s' BlockIdx=(%u, %u, %u), ThreadIdx=(%u, %u, %u)", message, blockIdx.x, blockIdx.y, blockIdx.z,
         threadIdx.x, threadIdx.y, threadIdx.z);
}

#define CUDA_SIM_PRINT(T, name, format, printed) \
  inline void print_value(T value) { printf("dtype=" name " value=" format "\n", printed); }

CUDA_SIM_PRINT(bool, "bool", "%s", value ? "true" : "false")
CUDA_SIM_PRINT(signed char, "signed char", "%d", value)
CUDA_SIM_PRINT(uchar, "unsigned char", "%u", value)
CUDA_SIM_PRINT(short, "short", "%d", value)
CUDA_SIM_PRINT(ushort, "unsigned short", "%u", value)
CUDA_SIM_PRINT(int, "int", "%d", value)
CUDA_SIM_PRINT(uint, "uint", "%u", value)
CUDA_SIM_PRINT(long, "long", "%ld", value)
CUDA_SIM_PRINT(unsigned long, "ulong", "%lu", value)
CUDA_SIM_PRINT(long long, "long long", "%lld", value)
CUDA_SIM_PRINT(float, "float", "%f", value)
CUDA_SIM_PRINT(double, "double", "%f", value)
CUDA_SIM_PRINT(half_t, "half_t", "%f", float(value))
CUDA_SIM_PRINT(bfloat16_t, "bfloat16_t", "%f", float(value))
CUDA_SIM_PRINT(fp8_e4_t, "fp8_e4_t", "%f", float(value))
CUDA_SIM_PRINT(fp8_e5_t, "fp8_e5_t", "%f", float(value))
CUDA_SIM_PRINT(const void*, "pointer", "%p", value)

}  // namespace cuda_sim

inline void debug_print_msg(const char* message) {
  cuda_sim::print_place(message);
  printf("\n");
}

template <typename T>
void debug_print_var(const char* message, T value) {
  cuda_sim::print_place(message);
  printf(": ");
  cuda_sim::print_value(value);
}

template <typename T>
void debug_print_buffer_value(const char* message, const char* buffer, int index, T value) {
  cuda_sim::print_place(message);
  printf(": buffer=%s, index=%d, ", buffer, index);
  cuda_sim::print_value(value);
}
