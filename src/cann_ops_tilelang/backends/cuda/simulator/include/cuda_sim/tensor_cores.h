// A warp's instructions for tiles: mma.sync, ldmatrix and stmatrix.
#pragma once

#include "cuda_sim/types.h"

namespace tl {

// By width.
enum class DataType {
  kInt4,
  kUInt4,
  kInt8,
  kUInt8,
  kFloat8_e4m3,
  kFloat8_e5m2,
  kFloat16,
  kBFloat16,
  kTensorFloat32,
  kFloat32,
  kInt32,
  kFloat64
};

}  // namespace tl

namespace cuda_sim {

// `a` is m by k, and `b` k by n.
struct Product {
  tl::DataType a, b, sums;
  int m, n, k;
};

// Waits for the whole warp, and adds this lane's part of the product to its `sums`.
void multiply_tiles(const Product& product, void* sums, const void* a, const void* b);

// Waits for the whole warp, and moves `count` matrices of 8 by 8 16-bit elements between shared memory and registers.
void move_matrices(Access access, int count, bool transposes, const void* row, void* registers);

}  // namespace cuda_sim

namespace tl {

template <DataType kA, DataType kB, DataType kSums, int kM, int kN, int kK, bool kTransposeA, bool kTransposeB>
  requires((kM == 8 || kM == 16) && kN == 8 && kK <= 64 && !kTransposeA && kTransposeB)
void mma_sync(void* sums, const void* a, const void* b) {
  cuda_sim::multiply_tiles({kA, kB, kSums, kM, kN, kK}, sums, a, b);
}

#define CUDA_SIM_MATRIX_MOVES(suffix, count, transposes)                                  \
  inline void ptx_ldmatrix_##suffix(const void* row, void* registers) {                   \
    cuda_sim::move_matrices(cuda_sim::Access::kRead, count, transposes, row, registers);  \
  }                                                                                       \
  template <typename... Words>                                                            \
  void ptx_stmatrix_m8n8_##suffix(const void* row, Words... words) {                      \
    uint registers[count] = {uint(words)...};                                             \
    cuda_sim::move_matrices(cuda_sim::Access::kWrite, count, transposes, row, registers); \
  }

CUDA_SIM_MATRIX_MOVES(x1, 1, false)
CUDA_SIM_MATRIX_MOVES(x2, 2, false)
CUDA_SIM_MATRIX_MOVES(x4, 4, false)
CUDA_SIM_MATRIX_MOVES(x1_trans, 1, true)
CUDA_SIM_MATRIX_MOVES(x2_trans, 2, true)
CUDA_SIM_MATRIX_MOVES(x4_trans, 4, true)

}  // namespace tl
