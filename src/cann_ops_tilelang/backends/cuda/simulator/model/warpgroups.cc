// wgmma: products of four warps, which read shared memory and write registers while their threads go on.
//
// The sums are computed at once. Until the wait, touching them, or writing an operand in shared memory, is a race.
#include "cuda_sim/warpgroups.h"

#include <deque>

#include "memory.h"
#include "ordering.h"
#include "tiles.h"
#include "warps.h"

namespace cuda_sim {

namespace {

struct Accumulator {
  const char* begin;
  size_t bytes;
  int group, line;
};

struct Products {
  std::deque<uint32_t> commits;  // when each group that is still running was committed
  int committed;
};

std::vector<Accumulator> accumulators[kMostThreads];
Products products[kMostThreads / kWarpgroup];

// A descriptor holds its buffer's number in ten bits that the hardware leaves unused.
constexpr int kBufferField = 52, kMostBuffers = 1 << 10;
std::vector<Buffer> described_buffers;

// Calls `take(line, k, value)` for the elements of an operand: the rows of `a`, or the columns of `b`.
template <typename Take>
void read_operand(uint64_t descriptor, tl::DataType type, int lines, int depth, bool is_transposed, Take take) {
  const auto field = [descriptor](int first) { return uint32_t(descriptor >> first & 0x3fff) << 4; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  const int span = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16, held = 128 / bits_of(type);  // by 16 bytes
  const size_t number = (descriptor >> kBufferField) % kMostBuffers;
  const Buffer buffer = number < described_buffers.size() ? described_buffers[number] : buffer_of(dynamic_shared());

  // Eight rows of `span` bytes are one block. The two offsets say where the next block is in each direction.
  const bool has_swapped_offsets = is_transposed && span == 16;
  const uint32_t along = has_swapped_offsets ? stride : leading, across = has_swapped_offsets ? leading : stride;
  for (int row = 0; row < (is_transposed ? depth : lines); ++row) {
    for (int piece = 0; piece < (is_transposed ? lines : depth) / held; ++piece) {
      const uint32_t offset = start + row / 8 * across + row % 8 * span + 16 * piece / span * along + 16 * piece % span;
      const uint8_t* elements = swizzled(offset, span);
      touch(kProducts + thread_number() / kWarpgroup, Access::kRead, buffer, elements, 16, nullptr);
      for (int i = 0, at = piece * held; i < held; ++i, ++at) {
        take(is_transposed ? at : row, is_transposed ? row : at, element_of(type, elements, i));
      }
    }
  }
}

}  // namespace

bool has_busy_registers;

void reset_warpgroups() {
  for (auto& own : std::span(accumulators, thread_count)) own.clear();
  for (Products& own : products) own.commits.clear();
  described_buffers.clear();
}

uint64_t describe_operand(const void* start, int swizzle, int leading, int stride) {
  const Buffer buffer = buffer_of(start);
  require_alignment(buffer, start, 16);
  const uint32_t offset = shared_offset(buffer, start);
  auto known = std::ranges::find(described_buffers, buffer);
  if (known == described_buffers.end()) known = described_buffers.insert(known, buffer);
  const uint64_t number = known - described_buffers.begin();
  return offset >> 4 | uint64_t(leading & 0x3fff) << 16 | uint64_t(stride & 0x3fff) << 32 | number << kBufferField |
         uint64_t(swizzle) << 62;
}

// Warp w holds rows 16w to 16w + 15 as it would for mma.sync, and its sums as one such tile for each 8 columns.
void start_product(const Product& product, const Operand& a, const Operand& b, void* sums, bool accumulates) {
  const int group = thread_number() / kWarpgroup;
  const Accumulator busy = {(char*)sums, size_t(product.n * bits_of(product.sums) / 16), products[group].committed,
                            source_line};
  accumulators[thread_number()].push_back(busy);
  has_busy_registers = true;

  struct Part {
    const void* a;
    Sums sums;
  } own = {a.registers, Sums(sums)};
  Part* const* threads = (Part* const*)meet_in_warpgroup("wgmma", &own);
  if (!threads) return;
  static TileRow left[64];
  static Tile right;
  read_operand(b.descriptor, product.b, product.n, product.k, b.is_transposed,
               [sign = a.sign * b.sign](int column, int k, double value) { right[k][column] = sign * value; });
  if (!a.registers) {
    read_operand(a.descriptor, product.a, product.m, product.k, a.is_transposed,
                 [](int row, int k, double value) { left[row][k] = value; });
  }
  for (int row = 0; row < product.m; ++row) {
    Part* const* quad = threads + row / 16 * kWarp + row % 8 * 4;
    const int half = row / 8 % 2;
    if (a.registers) {
      gather_row(product.a, {quad[0]->a, quad[1]->a, quad[2]->a, quad[3]->a}, half, 2, product.k, left[row]);
    }
    multiply_row(product, left[row], right, {&quad[0]->sums, &quad[1]->sums, &quad[2]->sums, &quad[3]->sums}, half, 2,
                 accumulates);
  }
  ++outcome->matrix_instructions;
}

void commit_products() {
  if (!meet_in_warpgroup("wgmma's commit", nullptr)) return;
  Products& own = products[thread_number() / kWarpgroup];
  own.commits.push_back(++clock.now);
  ++own.committed;
}

void wait_for_products(size_t groups_left) {
  const int group = thread_number() / kWarpgroup;
  Products& own = products[group];
  const int first_left = own.committed - groups_left;
  if (meet_in_warpgroup("wgmma's wait", nullptr) && own.commits.size() > groups_left) {
    const View view = view_of(kProducts + group, own.commits.end()[-1 - ptrdiff_t(groups_left)]);
    own.commits.erase(own.commits.begin(), own.commits.end() - groups_left);
    for (int thread = 0; thread < kWarpgroup; ++thread) learn(group * kWarpgroup + thread, view);
  }
  auto& busy = accumulators[thread_number()];
  std::erase_if(busy, [first_left](const Accumulator& each) { return each.group < first_left; });
  has_busy_registers = !busy.empty();
}

void require_idle_register(Access access, const Buffer& array, const void* address) {
  for (const Accumulator& busy : accumulators[thread_number()]) {
    if (size_t((const char*)address - busy.begin) >= busy.bytes) continue;
    fail("race", array.name,
         "thread %d %s %s[%td] before the wait for the asynchronous product that writes it in line %d", thread_number(),
         access == Access::kRead ? "reads" : "writes", array.name,
         ((const char*)address - (const char*)array.base) / array.element_bytes, busy.line);
  }
}

}  // namespace cuda_sim
