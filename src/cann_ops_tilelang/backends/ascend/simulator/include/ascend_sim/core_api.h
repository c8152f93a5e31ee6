// What a core does outside vector functions: synchronisation, copies and scalar code.
#pragma once

#include "ascend_sim/types.h"

namespace ascend_sim {

inline void asc_init() {}

int64_t asc_get_sub_block_id();

// model/sync.cc

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_M, PIPE_MTE1, PIPE_FIX, PIPE_ALL };
enum event_t : int {};
enum asc_mutex_execute_mode { ASC_LOCK_BLOCK, ASC_LOCK_NON_BLOCK };

void asc_sync_notify(pipe_t from, pipe_t to, event_t event);
void asc_sync_wait(pipe_t from, pipe_t to, event_t event);
void asc_sync_pipe(pipe_t pipe);
void asc_sync();
void asc_lock(pipe_t pipe, int mutex, asc_mutex_execute_mode mode);
void asc_unlock(pipe_t pipe, int mutex, asc_mutex_execute_mode mode);

// model/signals.cc

void asc_sync_inter_arrive(pipe_t pipe, int64_t flag);
void asc_sync_inter_wait(pipe_t pipe, int64_t flag);
void asc_sync_subblock_arrive(pipe_t pipe, int64_t flag);
void asc_sync_subblock_wait(pipe_t pipe, int64_t flag);
void asc_sync_block_arrive(pipe_t pipe, int64_t flag);
void asc_sync_block_wait(pipe_t pipe, int64_t flag);
void asc_sync_intra_arrive(pipe_t pipe, int64_t flag);
void asc_sync_intra_wait(pipe_t pipe, int64_t flag);

// model/gm.cc. In an atomic mode, a copy to GM combines its elements with those there.

enum class Combination { kAdd, kMax, kMin };

void set_atomic_mode(Combination combination, Type type);
void asc_set_atomic_none();

#define ASCEND_SIM_ATOMIC_MODES(name, type)                                                   \
  inline void asc_set_atomic_add_##name() { set_atomic_mode(Combination::kAdd, Type::type); } \
  inline void asc_set_atomic_max_##name() { set_atomic_mode(Combination::kMax, Type::type); } \
  inline void asc_set_atomic_min_##name() { set_atomic_mode(Combination::kMin, Type::type); }

ASCEND_SIM_ATOMIC_MODES(int8, s8)
ASCEND_SIM_ATOMIC_MODES(int16, s16)
ASCEND_SIM_ATOMIC_MODES(int32, s32)
ASCEND_SIM_ATOMIC_MODES(float16, f16)
ASCEND_SIM_ATOMIC_MODES(bfloat, bf16)
ASCEND_SIM_ATOMIC_MODES(float, f32)

#undef ASCEND_SIM_ATOMIC_MODES

// model/copies.cc

enum class asc_load_l2_cache_mode : int {};
enum class asc_store_l2_cache_mode : int {};

void asc_copy_gm2ub_align(Address dst, Address src, int64_t bursts, int64_t burst_bytes, int left_padding,
                          int right_padding, bool constant_padding, asc_load_l2_cache_mode, int64_t src_stride,
                          int64_t dst_stride);
void asc_copy_ub2gm_align(Address dst, Address src, int64_t bursts, int64_t burst_bytes, asc_store_l2_cache_mode,
                          int64_t dst_stride, int64_t src_stride);
void set_padding(uint32_t bits);

template <typename T>
void asc_set_copy_pad_val(T bits) {
  set_padding(bits);
}

// Scalar code

template <typename T>
T asc_load_dev(T* address) {
  return read_gm(*address);
}

template <typename T>
void asc_store_dev(T* address, T value) {
  write_gm(*address) = value;
}

// Poison wins, so that a minimum or maximum that was never started comes out wrong.
template <typename A, typename B>
auto min(A a, B b) {
  return a < b || is_poison(a) ? a : b;
}

template <typename A, typename B>
auto max(A a, B b) {
  return a > b || is_poison(a) ? a : b;
}

}  // namespace ascend_sim
