// Asynchronous copies from global to shared memory. Nobody may touch their bytes until their thread has waited.
#pragma once

#include "cuda_sim/hooks.h"

namespace cuda_sim {

// Without a `source` it writes zeros.
void start_copy(void* target, const void* source, size_t bytes);
void commit_copies();
void wait_for_copies(int groups_left);

// Whoever waits for this mbarrier's phase has waited for this thread's copies so far.
void complete_copies_on(const void* mbarrier);

}  // namespace cuda_sim

namespace tl {

template <int kBytes>
void cp_async_gs_conditional(void* target, const void* source, bool reads) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  cuda_sim::start_copy(target, reads ? source : nullptr, kBytes);
}

template <int kBytes>
void cp_async_gs(void* target, const void* source) {
  cp_async_gs_conditional<kBytes>(target, source, true);
}

inline void cp_async_commit() { cuda_sim::commit_copies(); }

template <int kGroupsLeft>
void cp_async_wait() {
  cuda_sim::wait_for_copies(kGroupsLeft);
}

}  // namespace tl
