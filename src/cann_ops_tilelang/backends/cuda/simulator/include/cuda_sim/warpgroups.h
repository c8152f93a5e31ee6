// wgmma: the asynchronous products of four warps.
#pragma once

#include "cuda_sim/tensor_cores.h"

namespace cuda_sim {

// It lies in `registers`, or else in shared memory as its descriptor says.
struct Operand {
  const void* registers;
  uint64_t descriptor;
  bool is_transposed;  // so that k is not the contiguous axis
  int sign;
};

// The offsets count 16 bytes.
uint64_t describe_operand(const void* start, int swizzle, int leading, int stride);

void start_product(const Product& product, const Operand& a, const Operand& b, void* sums, bool accumulates);
void commit_products();
void wait_for_products(size_t groups_left);

}  // namespace cuda_sim

namespace tl {

using GmmaDescriptor = uint64_t;

template <int kSwizzle = 0, int kLeading = 0, int kStride = 0>
void initialize_wgmma_descriptor(GmmaDescriptor& descriptor, const void* start) {
  descriptor = cuda_sim::describe_operand(start, kSwizzle, kLeading, kStride);
}

template <typename T>
void increase_descriptor_offset(GmmaDescriptor& descriptor, T bytes) {
  descriptor += bytes >> 4;
}

template <DataType kA, DataType kB, DataType kSums, int kM, int kN, int kK, bool kTransposeA, bool kTransposeB,
          int kSignA = 1, int kSignB = 1>
  requires(kM == 64 && kN <= 256 && kK <= 32)
void wgmma_ss(uint64_t a, uint64_t b, void* sums, bool accumulates) {
  cuda_sim::start_product({kA, kB, kSums, kM, kN, kK}, {nullptr, a, kTransposeA, kSignA},
                          {nullptr, b, kTransposeB, kSignB}, sums, accumulates);
}

template <DataType kA, DataType kB, DataType kSums, int kM, int kN, int kK, bool kTransposeA, bool kTransposeB,
          int kSignA = 1, int kSignB = 1>
  requires(kM == 64 && kN <= 256 && kK <= 32)
void wgmma_rs(const void* a, uint64_t b, void* sums, bool accumulates) {
  cuda_sim::start_product({kA, kB, kSums, kM, kN, kK}, {a, 0, false, kSignA}, {nullptr, b, kTransposeB, kSignB}, sums,
                          accumulates);
}

inline void warpgroup_commit_batch() { cuda_sim::commit_products(); }

template <int kGroupsLeft>
void warpgroup_wait() {
  cuda_sim::wait_for_products(kGroupsLeft);
}

template <int kGroupsLeft>
void wait_wgmma() {
  cuda_sim::wait_for_products(kGroupsLeft);
}

// These keep the compiler and the hardware from moving accesses to registers, which the model never does.
inline void warpgroup_arrive() {}
inline void warpgroup_fence_operand(const void* registers, int count) {}

}  // namespace tl
