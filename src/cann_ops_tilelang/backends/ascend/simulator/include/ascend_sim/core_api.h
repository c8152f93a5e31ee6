// What a vector core does outside vector functions: synchronisation, copies and scalar code.
#pragma once

#include "ascend_sim/types.h"

namespace ascend_sim {

inline void asc_init() {}

// model/sync.cc

enum pipe_t { PIPE_S, PIPE_V, PIPE_MTE2, PIPE_MTE3, PIPE_ALL };
enum event_t : int {};
enum asc_mutex_execute_mode { ASC_LOCK_BLOCK, ASC_LOCK_NON_BLOCK };

void asc_sync_notify(pipe_t from, pipe_t to, event_t event);
void asc_sync_wait(pipe_t from, pipe_t to, event_t event);
void asc_sync_pipe(pipe_t pipe);
void asc_sync();
void asc_lock(pipe_t pipe, int mutex, asc_mutex_execute_mode mode);
void asc_unlock(pipe_t pipe, int mutex, asc_mutex_execute_mode mode);
void asc_sync_inter_arrive(pipe_t pipe, int64_t flag);
void asc_sync_inter_wait(pipe_t pipe, int64_t flag);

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

template <typename A, typename B>
auto min(A a, B b) {
  return a < b ? a : b;
}

template <typename A, typename B>
auto max(A a, B b) {
  return a > b ? a : b;
}

}  // namespace ascend_sim
