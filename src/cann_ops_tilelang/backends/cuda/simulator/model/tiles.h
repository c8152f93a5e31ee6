// The arithmetic of the tensor cores, and how a tile lies in the registers of a warp.
#pragma once

#include "cuda_sim/tensor_cores.h"
#include "launch.h"

namespace cuda_sim {

inline constexpr int kDeepestTile = 64, kWidestTile = 256;

// A row of `a`, and all of `b` by depth and column.
using TileRow = double[kDeepestTile];
using Tile = double[kDeepestTile][kWidestTile];

int bits_of(tl::DataType type);
double element_of(tl::DataType type, const void* elements, int index);

// Reads a row of `a` or a column of `b` from the four lanes that hold it. They take turns with a register each, and a
// lane's registers of this row are `first`, `first + step` and so on.
void gather_row(tl::DataType type, const void* const (&lanes)[4], int first, int step, int depth, double* row);

// Adds `a @ b` to a row of sums, which four lanes hold as pairs of columns: the pairs `first`, `first + step` and so
// on.
void multiply_row(const Product& product, const TileRow& a, const Tile& b, void* const (&lanes)[4], int first, int step,
                  bool accumulates);

}  // namespace cuda_sim
