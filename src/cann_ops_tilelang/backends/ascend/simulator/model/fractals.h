// The layout of the Cube's matrices, and the unit flags that hand L0C from the Cube to the fixpipe and back.
//
// A matrix in L1 or an L0 is a row of *panels*. A panel has a block of each of the matrix's rows (in L0C, 16 sums), and
// 16 rows of a panel are a *fractal*. The vendor calls this Nz. The right operand is stored as its transpose would be.
#pragma once

#include "core.h"

namespace ascend_sim {

inline constexpr int kFractalRows = 16;
inline constexpr int kFractalBytes = kFractalRows * kBlockBytes;
inline constexpr int kScaleFractalBytes = 32;  // two scales for each of 16 rows
inline constexpr int kSumColumns = 16;
inline constexpr int kSumRowBytes = kSumColumns * 4;
inline constexpr int kSumFractalBytes = kFractalRows * kSumRowBytes;

inline size_t offset_of(Address address) { return reinterpret_cast<size_t>(address.bytes); }

// Returns the bytes of `count` runs that start `stride` apart, with the gaps between them.
inline size_t span_of(size_t count, size_t stride, size_t run) { return (count - 1) * stride + run; }

// Orders the running operation of M or FIX after the other pipe's release of these bytes of L0C.
void pass_unit_flags(pipe_t pipe, int mode, size_t offset, size_t bytes);

}  // namespace ascend_sim
