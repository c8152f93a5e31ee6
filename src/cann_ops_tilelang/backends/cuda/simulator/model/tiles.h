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

// One thread's registers of a product's sums.
struct Sums {
  explicit Sums(void* first) : registers(first), array(buffer_of(first)), thread(thread_number()) {}

  void* registers;
  Buffer array;
  int thread;
};

// Adds `a @ b` to a row of sums, which four lanes hold as pairs of columns: every `step`-th pair from `first` on.
void multiply_row(const Product& product, const TileRow& a, const Tile& b, const Sums* const (&lanes)[4], int first,
                  int step, bool accumulates);

}  // namespace cuda_sim
