#include "thread_races.h"

#include <unordered_map>

#include "gm.h"
#include "simt_api/asc_simt.h"
#include "ub.h"

namespace ascend_sim {
namespace {

constexpr size_t kWordBytes = 4;

// What one thread did to some bytes of a word.
struct Touch {
  Access access;
  uint8_t bytes;  // one bit for each
  int thread, warp_round, line;

  bool is_before(const Touch& later) const {
    return thread == later.thread || (thread / kWarpSize == later.thread / kWarpSize && warp_round < later.warp_round);
  }
};

// A byte that the running thread is about to write after another.
struct Overwrite {
  const uint8_t* byte;
  uint8_t old;
  Touch earlier, later;
};

std::unordered_multimap<const uint8_t*, Touch> touches;  // by word
std::vector<Overwrite> overwrites;

[[noreturn]] void fail_race(const uint8_t* byte, const Touch& earlier, const Touch& later) {
  const Memory& ub = own_ub();
  const ptrdiff_t offset = ub.offset_of(byte);
  const Region* tensor = is_in_ub(byte) ? nullptr : nearest_tensor(uint64_t(byte));
  const std::string place = tensor ? element_of(*tensor, uint64_t(byte) - tensor->begin) : ub.place(offset);
  source_line = later.line;
  fail("race", tensor ? tensor->name : ub.buffer_at(offset),
       "a thread %s %s, which thread %d %s in line %d, with no barrier between", verb_of(later.access), place.c_str(),
       earlier.thread, verb_of(earlier.access), earlier.line);
}

void touch_word(const uint8_t* word, const Touch& touch) {
  // Two threads stand for any number that did the same: a later thread differs from one of them.
  int alike = 0;
  Touch* outdated = nullptr;
  for (auto [at, end] = touches.equal_range(word); at != end; ++at) {
    Touch& earlier = at->second;
    const bool is_same_access = earlier.access == touch.access;
    if (is_same_access && earlier.bytes == touch.bytes) {
      ++alike;
      if (earlier.is_before(touch)) outdated = &earlier;
    }
    if (earlier.is_before(touch) || (is_same_access && touch.access != Access::kWrite)) continue;
    for (size_t byte = 0; byte < kWordBytes; ++byte) {
      if (!((earlier.bytes & touch.bytes) >> byte & 1)) continue;
      if (!is_same_access) fail_race(word + byte, earlier, touch);
      overwrites.push_back({word + byte, word[byte], earlier, touch});
    }
  }
  if (outdated) {
    *outdated = touch;
  } else if (alike < 2) {
    touches.emplace(word, touch);
  }
}

}  // namespace

void check_between_threads(Access access, const void* address, size_t bytes) {
  if (running_thread < 0) return;
  check_last_write();
  const auto* begin = static_cast<const uint8_t*>(address);
  for (const uint8_t* word = begin - uintptr_t(begin) % kWordBytes; word < begin + bytes; word += kWordBytes) {
    const int first = std::max(begin, word) - word, end = std::min(begin + bytes, word + kWordBytes) - word;
    touch_word(word, {access, uint8_t((1 << end) - (1 << first)), running_thread, warp_round(), source_line});
  }
}

void check_last_write() {
  for (const Overwrite& write : overwrites) {
    if (*write.byte != write.old) fail_race(write.byte, write.earlier, write.later);
  }
  overwrites.clear();
}

void forget_thread_accesses() {
  touches.clear();
  overwrites.clear();
}

}  // namespace ascend_sim
