// When each byte of a memory was last accessed in one way, such as written by one pipe.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "ascend_sim/types.h"

namespace ascend_sim {

using Time = uint32_t;

// Nearly all accesses cover whole blocks, so bytes get their own entries only in the other case.
class AccessLog {
 public:
  // calloc leaves untouched pages unmapped.
  explicit AccessLog(size_t bytes)
      : times_(static_cast<Time*>(std::calloc(bytes + 2 * bytes / kBlockBytes, sizeof(Time))), std::free),
        any_(times_.get()),
        whole_(any_ + bytes / kBlockBytes),
        byte_(whole_ + bytes / kBlockBytes) {}

  void record(size_t begin, size_t end, Time time) {
    latest_ = time;
    for (size_t at = begin; at < end;) {
      const size_t block = at / kBlockBytes, stop = std::min(end, (block + 1) * kBlockBytes);
      any_[block] = time;
      if (stop - at == kBlockBytes) {
        whole_[block] = time;
      } else {
        std::fill(byte_ + at, byte_ + stop, time);
      }
      at = stop;
    }
  }

  // Returns the first byte in the range that was accessed after `time`, or `end`.
  size_t first_after(size_t begin, size_t end, Time time) const {
    if (latest_ <= time) return end;
    for (size_t at = begin; at < end;) {
      const size_t block = at / kBlockBytes;
      if (any_[block] <= time) {
        at = (block + 1) * kBlockBytes;
      } else if (whole_[block] > time || byte_[at] > time) {
        return at;
      } else {
        ++at;
      }
    }
    return end;
  }

 private:
  Time latest_ = 0;
  std::unique_ptr<Time[], void (*)(void*)> times_;
  Time *any_, *whole_, *byte_;
};

}  // namespace ascend_sim
