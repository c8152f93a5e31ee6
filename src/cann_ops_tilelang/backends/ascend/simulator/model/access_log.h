// When each byte of a memory was last accessed in one way, such as written by one pipe.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "ascend_sim/types.h"

namespace ascend_sim {

using Time = uint32_t;

struct Stamp {
  Time time;
  int line;
};

// Nearly all accesses cover whole blocks, so bytes get their own entries only in the other case.
class AccessLog {
 public:
  // calloc leaves untouched pages unmapped.
  explicit AccessLog(size_t bytes)
      : blocks_(static_cast<Block*>(std::calloc(bytes / kBlockBytes, sizeof(Block))), std::free),
        bytes_(static_cast<Stamp*>(std::calloc(bytes, sizeof(Stamp))), std::free) {}

  void record(size_t begin, size_t end, Stamp stamp) {
    latest_ = stamp.time;
    for (size_t at = begin; at < end;) {
      const size_t stop = std::min(end, (at / kBlockBytes + 1) * kBlockBytes);
      Block& block = blocks_[at / kBlockBytes];
      block.any = stamp.time;
      if (stop - at == kBlockBytes) {
        block.whole = stamp;
      } else {
        std::fill(&bytes_[at], &bytes_[stop], stamp);
      }
      at = stop;
    }
  }

  // Returns the first byte in the range that was accessed after `time`, or `end`.
  size_t first_after(size_t begin, size_t end, Time time) const {
    if (latest_ <= time) return end;
    for (size_t at = begin; at < end;) {
      const Block& block = blocks_[at / kBlockBytes];
      if (block.any <= time) {
        at = (at / kBlockBytes + 1) * kBlockBytes;
      } else if (block.whole.time > time || bytes_[at].time > time) {
        return at;
      } else {
        ++at;
      }
    }
    return end;
  }

  int line_at(size_t at) const {
    const Stamp whole = blocks_[at / kBlockBytes].whole;
    return bytes_[at].time > whole.time ? bytes_[at].line : whole.line;
  }

 private:
  struct Block {
    Time any;
    Stamp whole;
  };

  Time latest_ = 0;
  std::unique_ptr<Block[], void (*)(void*)> blocks_;
  std::unique_ptr<Stamp[], void (*)(void*)> bytes_;
};

}  // namespace ascend_sim
