#include "ub.h"

#include "thread_races.h"

namespace ascend_sim {
namespace {

constexpr size_t kUsableUbBytes = 248 << 10;

// The hardware keeps a store and a load in order if they use the same register.
const void* current_register;
const void* stored_from[kUbBytes / kBlockBytes];

bool stored_from_current_register(size_t begin, size_t end) {
  const auto* first = stored_from + begin / kBlockBytes;
  const auto* last = stored_from + round_up_to_block(end) / kBlockBytes;
  return current_register && std::count(first, last, current_register) == last - first;
}

}  // namespace

NamedRegister::NamedRegister(const void* variable) { current_register = variable; }
NamedRegister::~NamedRegister() { current_register = nullptr; }

VectorFunction::VectorFunction() {
  require_pipe(PIPE_V);
  core->known[PIPE_V][core->agent(PIPE_V)] = now;  // the hardware orders one vector function after another
  issue(PIPE_V);
  core->scalar_pipe = PIPE_V;
  current_register = nullptr;  // a fault may have left one
}

VectorFunction::~VectorFunction() { core->scalar_pipe = PIPE_S; }

// The Cube names a place in either UB by its address in the first.
uint8_t* ub_base() { return ai_core->ub[core->unit == kSecondVector].data(); }

Memory& own_ub() {
  if (core->unit == kCube) fail("undefined", "", "the Cube reaches UB only through the fixpipe");
  return ai_core->ub[core->unit];
}

std::string ub_buffer_name(const void* address) { return own_ub().buffer_at(own_ub().offset_of(address)); }

void require_ub_alignment(const void* address, size_t alignment) {
  own_ub().require_alignment(own_ub().offset_of(address), alignment);
}

void check_ub(Access access, pipe_t pipe, const void* address, size_t bytes) {
  Memory& ub = own_ub();
  const size_t begin = ub.offset_of(address), end = begin + bytes;
  ub.access(access, pipe, begin, bytes);
  if (pipe == PIPE_V && access != Access::kRead) {
    std::fill(stored_from + begin / kBlockBytes, stored_from + round_up_to_block(end) / kBlockBytes, current_register);
  }
}

void load_from_ub(uint8_t* dst, const uint8_t* address, size_t bytes) {
  Memory& ub = own_ub();
  const size_t begin = ub.offset_of(address), end = begin + bytes;
  ub.require_in_buffer(Access::kRead, PIPE_V, begin, 1);
  if (end > kUsableUbBytes) {
    fail("bounds", ub.buffer_at(begin), "V reads %zu bytes at %s, past the usable UB", bytes, ub.place(begin).c_str());
  }
  const size_t checked_end = std::min(end, ub.version_end(begin));
  std::memcpy(dst, address, bytes);
  for (const Memory::Visitor& other : ub.visitors()) {
    if (other.agent == core->agent(PIPE_V) && stored_from_current_register(begin, end)) continue;
    ub.require_after(Access::kRead, PIPE_V, Access::kWrite, other, begin, checked_end);
    const size_t racing = other.writes.first_after(checked_end, end, core->known[PIPE_V][other.agent]);
    std::fill(dst + (racing - begin), dst + bytes, kPoison);
  }
  ub.record(Access::kRead, PIPE_V, begin, checked_end);
}

void check_ub_element(Access access, const void* address, size_t bytes, size_t alignment) {
  if (core->scalar_pipe == PIPE_S) issue(PIPE_S);
  require_ub_alignment(address, alignment);
  check_ub(access, core->scalar_pipe, address, bytes);
  check_between_threads(access, address, bytes);
}

}  // namespace ascend_sim
