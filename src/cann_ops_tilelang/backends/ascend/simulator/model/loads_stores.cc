// Moves between UB and registers.
#include "lanes.h"
#include "ub.h"

namespace ascend_sim {
namespace {

constexpr Types kLoadable = kB8 | kB16 | kB32;

// Reads `bytes` from UB, and fills lane i of `dst` from the element `source(i)` among them.
template <typename Source>
void load(const char* name, Types allowed, Out dst, Address src, int32_t offset, int bytes, Source source) {
  start_instruction(name, allowed, dst.type);
  const uint8_t* address = src.bytes + ptrdiff_t{offset} * width_of(dst.type);
  require_ub_alignment(address, std::min(bytes, kBlockBytes));
  alignas(16) uint8_t data[2 * kVectorBytes];
  load_from_ub(data, address, bytes);
  move_lanes(dst, data, source);
}

void store_bytes(uint8_t* address, const uint8_t* data, int bytes) {
  check_ub(Access::kWrite, PIPE_V, address, bytes);
  std::memcpy(address, data, bytes);
}

// Stores the active ones among `count` lanes from `begin` on, as `stored` bytes each.
void store_active_lanes(uint8_t* address, const uint8_t* data, Mask mask, int begin, int count, int width, int stored) {
  for (int first = 0, end; first < count; first = end + 1) {
    for (end = first; end < count && bit(mask, (begin + end) * width);) ++end;
    if (end > first) store_bytes(address + first * stored, data + (begin + first) * stored, (end - first) * stored);
  }
}

// Stores the low `1 / fraction` of each active lane, with the lanes side by side.
void store(const char* name, Types allowed, Address dst, In src, int32_t offset, Mask mask, int fraction) {
  start_instruction(name, allowed, src.type);
  const int width = width_of(src.type), stored = width / fraction, count = lanes_of(src.type);
  uint8_t* address = dst.bytes + ptrdiff_t{offset} * width;
  require_ub_alignment(address, kBlockBytes);
  Register packed(unsigned_of(stored));
  if (fraction > 1) move_lanes(packed, src.bytes, [=](int lane) { return lane < count ? lane * fraction : -1; });
  const uint8_t* data = fraction > 1 ? packed.bytes : src.bytes;
  if (all_active(mask, width)) return store_bytes(address, data, count * stored);
  store_active_lanes(address, data, mask, 0, count, width, stored);
}

// Fills a mask from `bytes` of UB, with bit `source(i)` among them as its bit i.
template <typename Source>
void load_mask(vector_bool& dst, const uint32_t* src, int32_t offset, int bytes, Source source) {
  ++outcome->vector_instructions;
  const uint8_t* address = reinterpret_cast<const uint8_t*>(src) + offset;
  require_ub_alignment(address, std::min(bytes, kBlockBytes));
  uint8_t data[2 * sizeof dst];
  load_from_ub(data, address, bytes);
  dst = {};
  for (int index = 0; index < kVectorBytes; ++index)
    set_bit(dst, index, data[source(index) / 8] >> source(index) % 8 & 1);
}

void store_mask(uint32_t* dst, Mask src, int32_t offset, int bytes) {
  uint8_t* address = reinterpret_cast<uint8_t*>(dst) + offset;
  require_ub_alignment(address, bytes);
  store_bytes(address, reinterpret_cast<const uint8_t*>(src.words), bytes);
}

}  // namespace

void asc_mem_bar(Barrier barrier) {
  if (barrier == VST_VLD || barrier == VV_ALL) core->known[PIPE_V][core->agent(PIPE_V)] = now++;
}

void asc_loadalign(Out dst, Address src, int32_t offset) {
  load(__func__, kLoadable | kInt64, dst, src, offset, kVectorBytes, [](int lane) { return lane; });
}

void asc_loadalign_brc_elem(Out dst, Address src, int32_t offset) {
  load(__func__, kLoadable, dst, src, offset, width_of(dst.type), [](int) { return 0; });
}

void asc_loadalign_brc_datablock(Out dst, Address src, int32_t offset) {
  const int per_block = kBlockBytes / width_of(dst.type);
  load(__func__, kLoadable, dst, src, offset, kBlockBytes, [=](int lane) { return lane & (per_block - 1); });
}

void asc_loadalign_brc_elem2datablock(Out dst, Address src, int32_t offset) {
  const int width = width_of(dst.type), bytes = kVectorBytes / kBlockBytes * width;
  load(__func__, kB16 | kB32, dst, src, offset, bytes, [=](int lane) { return lane * width / kBlockBytes; });
}

void asc_loadalign_upsample(Out dst, Address src, int32_t offset) {
  load(__func__, kB8 | kB16, dst, src, offset, kVectorBytes / 2, [](int lane) { return lane / 2; });
}

void asc_loadalign_downsample(Out dst, Address src, int32_t offset) {
  load(__func__, kB8 | kB16, dst, src, offset, 2 * kVectorBytes, [](int lane) { return 2 * lane; });
}

void asc_loadalign_unpack(Out dst, Address src, int32_t offset) {
  load(__func__, kLoadable, dst, src, offset, kVectorBytes / 2, [](int lane) { return lane % 2 ? -1 : lane / 2; });
}

void asc_loadalign_unpack4(Out dst, Address src, int32_t offset) {
  load(__func__, kB8, dst, src, offset, kVectorBytes / 4, [](int lane) { return lane % 4 ? -1 : lane / 4; });
}

void asc_loadalign_deintlv(Out even, Out odd, Address src) {
  start_instruction(__func__, kLoadable, even.type);
  require_ub_alignment(src.bytes, kBlockBytes);
  alignas(16) uint8_t data[2 * kVectorBytes];
  load_from_ub(data, src.bytes, sizeof data);
  move_lanes(even, data, [](int lane) { return 2 * lane; });
  move_lanes(odd, data, [](int lane) { return 2 * lane + 1; });
}

void asc_loadalign(vector_bool& dst, uint32_t* src, int32_t offset) {
  load_mask(dst, src, offset, sizeof dst, [](int index) { return index; });
}

void asc_loadalign_upsample(vector_bool& dst, uint32_t* src, int32_t offset) {
  load_mask(dst, src, offset, sizeof dst / 2, [](int index) { return index / 2; });
}

void asc_loadalign_downsample(vector_bool& dst, uint32_t* src, int32_t offset) {
  load_mask(dst, src, offset, 2 * sizeof dst, [](int index) { return 2 * index; });
}

// The first eight indices count bytes, and their lanes of the mask stand for the blocks.
void asc_gather_datablock(Out dst, Address base, In index, Mask mask) {
  start_instruction(__func__, kLoadable | kInt64, base.type);
  require_ub_alignment(base.bytes, kBlockBytes);
  Lanes<int64_t> offsets;
  unpack(index, offsets);
  std::memset(dst.bytes, 0, kVectorBytes);
  for (int block = 0; block < kVectorBytes / kBlockBytes; ++block) {
    if (!bit(mask, 4 * block)) continue;
    require_ub_alignment(base.bytes + offsets[block], kBlockBytes);
    load_from_ub(dst.bytes + block * kBlockBytes, base.bytes + offsets[block], kBlockBytes);
  }
}

// An element narrower than its index is extended with zeros. The vendor asks for a base on a block, but TileKernels
// gathers from other addresses.
void asc_gather(Out dst, Address base, In index, Mask mask) {
  start_instruction(__func__, kNumbers | kFp8, base.type);
  const int width = width_of(base.type), lane_width = width_of(index.type);
  if (width != 2 || index.type != Type::u32) require_type(__func__, index.type, unsigned_of(std::max(width, 2)));
  require_ub_alignment(base.bytes, width);
  Lanes<int64_t> elements;
  unpack(index, elements);
  std::memset(dst.bytes, 0, kVectorBytes);
  for (int lane = 0; lane < lanes_of(index.type); ++lane) {
    const int at = lane * lane_width;
    if (bit(mask, at)) load_from_ub(dst.bytes + at, base.bytes + elements[lane] * width, width);
  }
}

void asc_storealign(Address dst, In src, int32_t offset, Mask mask) {
  store(__func__, kLoadable, dst, src, offset, mask, 1);
}

void asc_storealign(Address dst, In src, uint16_t block_stride, uint16_t first_block, Mask mask) {
  start_instruction(__func__, kLoadable, src.type);
  require_ub_alignment(dst.bytes, kBlockBytes);
  const int width = width_of(src.type), per_block = kBlockBytes / width;
  for (int block = 0; block < kVectorBytes / kBlockBytes; ++block) {
    uint8_t* address = dst.bytes + (first_block + block * block_stride) * kBlockBytes;
    store_active_lanes(address, src.bytes, mask, block * per_block, per_block, width, width);
  }
}

void asc_storealign(uint32_t* dst, Mask src, int32_t offset) {
  ++outcome->vector_instructions;
  store_mask(dst, src, offset, sizeof src);
}

void asc_storealign_pack(uint32_t* dst, Mask src, int32_t offset) {
  vector_bool packed;
  asc_pack_to_low(packed, src);  // counts as this instruction
  store_mask(dst, packed, offset, sizeof packed / 2);
}

void asc_storealign_pack(Address dst, In src, int32_t offset, Mask mask) {
  store(__func__, kB16 | kB32, dst, src, offset, mask, 2);
}

void asc_storealign_pack_quarter(Address dst, In src, int32_t offset, Mask mask) {
  store(__func__, kB32, dst, src, offset, mask, 4);
}

void asc_storealign_1st(Address dst, In src, int32_t offset) {
  start_instruction(__func__, kLoadable, src.type);
  const int width = width_of(src.type);
  require_ub_alignment(dst.bytes, width);
  store_bytes(dst.bytes + ptrdiff_t{offset} * width, src.bytes, width);
}

void asc_storealign_intlv(Address dst, In even, In odd) {
  require_ub_alignment(dst.bytes, kBlockBytes);
  Register low(even.type), high(even.type);
  asc_intlv(low, high, even, odd);  // counts as this instruction
  store_bytes(dst.bytes, low.bytes, kVectorBytes);
  store_bytes(dst.bytes + kVectorBytes, high.bytes, kVectorBytes);
}

// Of 8-bit elements, only the even lanes are stored.
void asc_scatter(Address base, In src, In index, Mask mask) {
  start_instruction(__func__, kNumbers, src.type);
  const int width = width_of(src.type), lane_width = std::max(width, 2);
  require_type(__func__, index.type, unsigned_of(lane_width));
  require_ub_alignment(base.bytes, kBlockBytes);
  Lanes<int64_t> elements;
  unpack(index, elements);
  const int count = lanes_of(index.type);
  for (int lane = 0; lane < count; ++lane) {
    const int at = lane * lane_width;
    if (bit(mask, at)) store_bytes(base.bytes + elements[lane] * width, src.bytes + at, width);
  }
  for (int lane = 0; lane < count; ++lane) {
    const int at = lane * lane_width;
    const uint8_t* address = base.bytes + elements[lane] * width;
    if (bit(mask, at) && std::memcmp(address, src.bytes + at, width) != 0) {
      fail("undefined", ub_buffer_name(address), "lanes scatter different values to index %d", int(elements[lane]));
    }
  }
}

}  // namespace ascend_sim
