// Barriers in shared memory, which count arrivals and bytes.
#pragma once

#include "cuda_sim/copies.h"

namespace cuda_sim {

void mbarrier_init(const void* address, uint count);
void mbarrier_arrive(const void* address);
void mbarrier_expect(const void* address, uint bytes);

// Waits for the end of the phase with this parity.
void mbarrier_wait(const void* address, uint parity);

}  // namespace cuda_sim

struct Barrier {
  uint64_t opaque;

  void init(uint count) const { cuda_sim::mbarrier_init(this, count); }
  void wait(uint parity) const { cuda_sim::mbarrier_wait(this, parity); }
  void arrive() const { cuda_sim::mbarrier_arrive(this); }
  void expect_transaction(uint bytes) const { cuda_sim::mbarrier_expect(this, bytes); }
  void arrive_and_expect_tx(uint bytes) const {
    expect_transaction(bytes);
    arrive();
  }
};

namespace tl {

// It adds one to the arrivals that are expected, and then arrives.
inline void mbarrier_cp_async_arrive(const Barrier& barrier) { cuda_sim::complete_copies_on(&barrier); }

inline void mbarrier_cp_async_arrive_noinc(const Barrier& barrier) {
  cuda_sim::complete_copies_on(&barrier);
  barrier.arrive();
}

// The model has one view of memory, so it cannot miss these.
inline void fence_barrier_init() {}
inline void fence_proxy_async() {}

}  // namespace tl
