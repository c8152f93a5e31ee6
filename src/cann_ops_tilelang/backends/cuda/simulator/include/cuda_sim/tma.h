// The tensor memory accelerator, which copies a box of a tensor, or a run of bytes, to or from shared memory.
#pragma once

#include "cuda_sim/mbarriers.h"
#include "cuda_sim/types.h"

namespace cuda_sim {

// What lies outside the tensor is loaded as zeros, and is not stored.
void load_box(const int64_t* map, const void* mbarrier, const void* shared, const int* start, int rank);
void store_box(const int64_t* map, const void* shared, const int* start, int rank, bool adds);

void load_bytes(void* shared, const void* global, const void* mbarrier, uint bytes);
void store_bytes(void* global, const void* shared, uint bytes, bool adds_floats);

void commit_stores();
void wait_for_stores(size_t groups_left);

}  // namespace cuda_sim

// The numbers that host.py got for cuTensorMapEncodeTiled.
struct CUtensorMap {
  const int64_t* fields;
};

namespace tl {

enum class CacheHintSm90 { EVICT_NORMAL, EVICT_FIRST, EVICT_LAST };

template <CacheHintSm90 = CacheHintSm90::EVICT_NORMAL, typename... Indices>
void tma_load(CUtensorMap map, const Barrier& barrier, const void* shared, Indices... indices) {
  const int start[] = {int(indices)...};
  cuda_sim::load_box(map.fields, &barrier, shared, start, sizeof...(indices));
}

template <CacheHintSm90 = CacheHintSm90::EVICT_NORMAL, typename... Indices>
void tma_store(CUtensorMap map, const void* shared, Indices... indices) {
  const int start[] = {int(indices)...};
  cuda_sim::store_box(map.fields, shared, start, sizeof...(indices), false);
}

template <typename... Indices>
void tma_store_add(CUtensorMap map, const void* shared, Indices... indices) {
  const int start[] = {int(indices)...};
  cuda_sim::store_box(map.fields, shared, start, sizeof...(indices), true);
}

template <CacheHintSm90 = CacheHintSm90::EVICT_NORMAL>
void tma_load(void* shared, const void* global, const Barrier& barrier, uint bytes) {
  cuda_sim::load_bytes(shared, global, &barrier, bytes);
}

template <CacheHintSm90 = CacheHintSm90::EVICT_NORMAL>
void tma_store(void* global, const void* shared, uint bytes) {
  cuda_sim::store_bytes(global, shared, bytes, false);
}

inline void tma_store_add(float* shared, float* global, uint bytes) {
  cuda_sim::store_bytes(global, shared, bytes, true);
}
inline void tma_store_arrive() { cuda_sim::commit_stores(); }

// A wait for the reads alone counts for the writes too.
template <int kGroupsLeft, bool kOnlyForReads = true>
void tma_store_wait() {
  cuda_sim::wait_for_stores(kGroupsLeft);
}

inline void prefetch_tma_descriptor(CUtensorMap) {}

}  // namespace tl
