// The tensor memory accelerator. As with cp.async, bytes move at once and are a race to touch before their wait.
#include "cuda_sim/tma.h"

#include <cstring>
#include <deque>

#include "mbarriers.h"
#include "memory.h"
#include "ordering.h"

namespace cuda_sim {

namespace {

constexpr int kPiece = 16, kBoxAlignment = 128, kLongestBox = 256;

// CUtensorMapDataType, as far as its elements are whole bytes.
enum MapType { kU8, kU16, kU32, kI32, kU64, kI64, kF16, kF32, kF64, kBf16, kF32Ftz, kTf32, kTf32Ftz, kMapTypes };
constexpr int kMapTypeBytes[kMapTypes] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};

// The arguments of cuTensorMapEncodeTiled. The first axis is the contiguous one, and has a stride too.
struct TensorMap {
  int type, rank;
  uint8_t* address;
  const int64_t *sizes, *strides, *box, *steps;
  int interleave, swizzle, fills_nan;

  explicit TensorMap(const int64_t* fields)
      : type(fields[0]),
        rank(fields[1]),
        address((uint8_t*)fields[2]),
        sizes(fields + 3),
        strides(sizes + rank),
        box(strides + rank),
        steps(box + rank),
        interleave(steps[rank]),
        swizzle(steps[rank + 1]),
        fills_nan(steps[rank + 3]) {}

  int span() const { return kPiece << swizzle; }
};

std::deque<uint32_t> store_groups[kMostThreads];  // when each was committed

int store_actor() { return kStores + thread_number() / kWarp; }

void validate(const TensorMap& map, const Buffer& tensor, const int* start, int rank) {
  const int64_t row_bytes = map.box[0] * tensor.element_bytes;
  const bool has_steps = std::any_of(map.steps, map.steps + map.rank, [](int64_t step) { return step != 1; });
  if (map.interleave || map.fills_nan || map.swizzle > 3 || has_steps || (map.swizzle && row_bytes < map.span())) {
    fail("unmodelled", tensor.name,
         "a tensor map with interleaving, steps, NaN fill or a partial swizzle is not modelled");
  }
  const bool fits =
      std::all_of(map.box, map.box + map.rank, [](int64_t size) { return 0 < size && size <= kLongestBox; });
  if (rank != map.rank || !fits || row_bytes % kPiece || (map.swizzle && row_bytes > map.span())) {
    fail("undefined", tensor.name, "TMA takes no box of %d axes with rows of %lld bytes here", rank,
         (long long)row_bytes);
  }
  require_alignment(tensor, map.address, kPiece);
  require_alignment(tensor, map.address + start[0] * tensor.element_bytes, kPiece);
  for (int axis = 1; axis < rank; ++axis) {
    if (map.strides[axis] % kPiece) {
      fail("alignment", tensor.name, "TMA needs strides of whole 16 bytes, got %lld", (long long)map.strides[axis]);
    }
  }
}

// Calls `move(tensor, in the tensor, in shared memory, bytes inside the tensor)` for each 16 bytes of a box.
template <typename Move>
size_t for_each_piece(const TensorMap& map, const Buffer& tile, const void* shared, const int* start, int rank,
                      Move move) {
  Buffer tensor = buffer_of(map.address);
  if (map.type >= kMapTypes) fail("unmodelled", tensor.name, "TMA of elements below a byte is not modelled");
  tensor.element_bytes = kMapTypeBytes[map.type];
  validate(map, tensor, start, rank);
  require_alignment(tile, shared, kBoxAlignment);
  const uint32_t first = shared_offset(tile, shared);
  uint32_t offset = first;
  int64_t rows = 1;
  for (int axis = 1; axis < rank; ++axis) rows *= map.box[axis];
  for (int64_t row = 0; row < rows; ++row) {
    uint8_t* address = map.address;
    int64_t row_bytes = map.sizes[0] * tensor.element_bytes;
    for (int64_t axis = 1, rest = row; axis < rank; rest /= map.box[axis++]) {
      const int64_t index = start[axis] + rest % map.box[axis];
      if (index < 0 || index >= map.sizes[axis]) row_bytes = 0;
      address += index * map.strides[axis];
    }
    const int64_t begin = int64_t(start[0]) * tensor.element_bytes, end = begin + map.box[0] * tensor.element_bytes;
    for (int64_t at = begin; at < end; at += kPiece, offset += kPiece) {
      move(tensor, address + at, swizzled(offset, map.span()),
           at < 0 ? 0 : std::clamp<int64_t>(row_bytes - at, 0, kPiece));
    }
  }
  return offset - first;
}

template <typename T>
void add_elements(uint8_t* target, const uint8_t* source, size_t bytes) {
  for (size_t i = 0; i < bytes / sizeof(T); ++i) ((T*)target)[i] = ((T*)target)[i] + ((const T*)source)[i];
}

void add_elements(int type, uint8_t* target, const uint8_t* source, size_t bytes) {
  switch (type) {
    case kU32:
    case kI32:
      return add_elements<uint32_t>(target, source, bytes);
    case kU64:
      return add_elements<uint64_t>(target, source, bytes);
    case kF16:
      return add_elements<half_t>(target, source, bytes);
    case kBf16:
      return add_elements<bfloat16_t>(target, source, bytes);
    case kF32:
      return add_elements<float>(target, source, bytes);
    default:
      fail("unmodelled", "", "a TMA store that adds is not modelled for the tensor map's type %d", type);
  }
}

void store(const Buffer& tensor, uint8_t* global, const Buffer& tile, const uint8_t* shared, size_t bytes,
           int sum_type) {
  touch(store_actor(), Access::kRead, tile, shared, bytes, nullptr);
  touch(store_actor(), sum_type < 0 ? Access::kWrite : Access::kAtomic, tensor, global, bytes, shared);
  sum_type < 0 ? void(std::memcpy(global, shared, bytes)) : add_elements(sum_type, global, shared, bytes);
}

void require_bulk_alignment(const Buffer& tensor, const void* global, const Buffer& tile, const void* shared,
                            uint bytes) {
  require_alignment(tensor, global, kPiece);
  require_alignment(tile, shared, kPiece);
  if (bytes % kPiece) fail("alignment", tensor.name, "TMA moves whole 16 bytes, got %u", bytes);
}

}  // namespace

void reset_tma() {
  for (auto& groups : std::span(store_groups, thread_count)) groups.clear();
}

void load_box(const int64_t* map, const void* mbarrier, const void* shared, const int* start, int rank) {
  const Buffer tile = buffer_of(shared);
  const int actor = actor_of(mbarrier);
  const auto load = [&](const Buffer& tensor, const uint8_t* global, uint8_t* target, size_t bytes) {
    uint8_t data[kPiece] = {};
    if (bytes) {
      touch(actor, Access::kRead, tensor, global, bytes, nullptr);
      std::memcpy(data, global, bytes);
    }
    touch(actor, Access::kWrite, tile, target, kPiece, data);
    std::memcpy(target, data, kPiece);
  };
  complete_bytes(mbarrier, for_each_piece(TensorMap(map), tile, shared, start, rank, load));
}

void store_box(const int64_t* fields, const void* shared, const int* start, int rank, bool adds) {
  const Buffer tile = buffer_of(shared);
  const TensorMap map(fields);
  for_each_piece(map, tile, shared, start, rank,
                 [&](const Buffer& tensor, uint8_t* global, uint8_t* source, size_t bytes) {
                   if (bytes) store(tensor, global, tile, source, bytes, adds ? map.type : -1);
                 });
}

void load_bytes(void* shared, const void* global, const void* mbarrier, uint bytes) {
  const Buffer tensor = buffer_of(global), tile = buffer_of(shared);
  require_bulk_alignment(tensor, global, tile, shared, bytes);
  touch(actor_of(mbarrier), Access::kRead, tensor, global, bytes, nullptr);
  touch(actor_of(mbarrier), Access::kWrite, tile, shared, bytes, global);
  std::memcpy(shared, global, bytes);
  complete_bytes(mbarrier, bytes);
}

void store_bytes(void* global, const void* shared, uint bytes, bool adds_floats) {
  const Buffer tensor = buffer_of(global), tile = buffer_of(shared);
  require_bulk_alignment(tensor, global, tile, shared, bytes);
  store(tensor, (uint8_t*)global, tile, (const uint8_t*)shared, bytes, adds_floats ? kF32 : -1);
}

void commit_stores() { store_groups[thread_number()].push_back(++clock.now); }

void wait_for_stores(size_t groups_left) {
  auto& groups = store_groups[thread_number()];
  for (; groups.size() > groups_left; groups.pop_front())
    learn(thread_number(), view_of(store_actor(), groups.front()));
}

}  // namespace cuda_sim
