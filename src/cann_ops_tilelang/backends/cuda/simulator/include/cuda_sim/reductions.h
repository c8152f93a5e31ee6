// TileLang's reductions and scans over threads. It may combine the values in another order.
#pragma once

#include "cuda_sim/halves.h"
#include "cuda_sim/threads.h"

namespace tl {

CUDA_SIM_OPERATION(BitAndOp, and2, a& b)
CUDA_SIM_OPERATION(BitOrOp, or2, a | b)
CUDA_SIM_OPERATION(BitXorOp, xor2, a ^ b)

// On both halves of a value that holds a `Pair`.
template <typename Operation, typename Pair>
struct OnPair {
  template <typename T>
  T operator()(T a, T b) const {
    const Pair left = __builtin_bit_cast(Pair, a), right = __builtin_bit_cast(Pair, b);
    return __builtin_bit_cast(T, Pair{Operation()(left.x, right.x), Operation()(left.y, right.y)});
  }
};

#define CUDA_SIM_ON_PAIRS(Operation)                   \
  using Operation##_f32x2 = OnPair<Operation, float2>; \
  using Operation##_fp16x2 = OnPair<Operation, half2>; \
  using Operation##_bf16x2 = OnPair<Operation, __nv_bfloat162>;

CUDA_SIM_ON_PAIRS(SumOp)
CUDA_SIM_ON_PAIRS(MaxOp)
CUDA_SIM_ON_PAIRS(MinOp)
CUDA_SIM_ON_PAIRS(MaxOpNan)
CUDA_SIM_ON_PAIRS(MinOpNan)

template <int kCount>
struct NamedBarrier {
  static void sync(int number) { cuda_sim::barrier(number, kCount); }
};

using SyncThreadsBarrier = NamedBarrier<0>;

// Over the threads `kStep` apart in each run of `kThreads`.
template <typename Operation, int kThreads, int kStep, int kFirst = 0, typename Barrier = SyncThreadsBarrier,
          int kValues = 1, int kWorkspaceStride = 0>
struct AllReduce {
  template <typename T>
  static T run(T value, const void* workspace = nullptr) {
    const int thread = cuda_sim::thread_number();
    for (int distance = kThreads / 2; distance >= kStep; distance /= 2) {
      if (distance < 32) {
        value = Operation()(value, __shfl_xor_sync(~0u, value, distance));
        continue;
      }
      Barrier::sync(1);
      cuda_sim::exchanged(thread) = cuda_sim::bits_in(value);
      Barrier::sync(2);
      value = Operation()(value, *(T*)&cuda_sim::exchanged(kFirst + ((thread - kFirst) ^ distance)));
    }
    return value;
  }

  template <typename T>
  static void run_batch(T* values, const void* workspace = nullptr) {
    for (int i = 0; i < kValues; ++i) values[i] = run(values[i]);
  }
};

#define CUDA_SIM_WARP_REDUCTION(name, Operation)    \
  template <typename T>                             \
  T warp_reduce_##name(T value) {                   \
    return AllReduce<Operation, 32, 1>::run(value); \
  }

CUDA_SIM_WARP_REDUCTION(sum, SumOp)
CUDA_SIM_WARP_REDUCTION(max, MaxOp)
CUDA_SIM_WARP_REDUCTION(min, MinOp)
CUDA_SIM_WARP_REDUCTION(bitand, BitAndOp)
CUDA_SIM_WARP_REDUCTION(bitor, BitOrOp)

// The warps take the lines in turns. A warp's first lane does all of its work, and for 16-bit floats in fp32.
template <typename Operation, int kThreads, int kAxis, bool kBackwards, int kFirst>
struct Scan {
  template <typename T>
  static void run(const T* source, T* target, int rows, int columns, int source_pitch, int target_pitch) {
    const cuda_sim::Buffer from = cuda_sim::buffer_of(source), to = cuda_sim::buffer_of(target);
    const int lines = kAxis ? rows : columns, length = kAxis ? columns : rows;
    if (cuda_sim::lane()) return;
    for (int line = (cuda_sim::thread_number() - kFirst) / 32; line < lines; line += kThreads / 32) {
      decltype(+*source) total;
      for (int step = 0; step < length; ++step) {
        const int at = kBackwards ? length - 1 - step : step, row = kAxis ? line : at, column = kAxis ? at : line;
        const decltype(total) value = cuda_sim::read(from, source[row * source_pitch + column]);
        total = step ? Operation()(total, value) : value;
        cuda_sim::write(to, target[row * target_pitch + column]) = T(total);
      }
    }
  }

  template <typename T>
  static void run(const T* source, T* target, int length) {
    run(source, target, 1, length, 0, 0);
  }
};

template <int kThreads, bool kBackwards = false, int kFirst = 0>
using CumSum1D = Scan<SumOp, kThreads, 1, kBackwards, kFirst>;
template <int kThreads, bool kBackwards = false, int kFirst = 0>
using CumMax1D = Scan<MaxOp, kThreads, 1, kBackwards, kFirst>;
template <int kThreads, int kAxis = 0, bool kBackwards = false, int kFirst = 0>
using CumSum2D = Scan<SumOp, kThreads, kAxis, kBackwards, kFirst>;
template <int kThreads, int kAxis = 0, bool kBackwards = false, int kFirst = 0>
using CumMax2D = Scan<MaxOp, kThreads, kAxis, kBackwards, kFirst>;

}  // namespace tl
