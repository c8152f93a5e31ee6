// When each byte of UB was last accessed in one way, such as written by one pipe.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "ascend_sim/types.h"

namespace ascend_sim {

using Time = uint32_t;

inline constexpr size_t kUbBytes = 256 << 10;

// Nearly all accesses cover whole blocks, so bytes get their own entries only in the other case.
class AccessLog {
 public:
  void record(size_t begin, size_t end, Time time) {
    latest_ = time;
    for (size_t at = begin; at < end;) {
      const size_t block = at / kBlockBytes, stop = std::min(end, (block + 1) * kBlockBytes);
      times_->any[block] = time;
      if (stop - at == kBlockBytes) {
        times_->whole[block] = time;
      } else {
        std::fill(times_->byte + at, times_->byte + stop, time);
      }
      at = stop;
    }
  }

  // Returns the first byte in the range that was accessed after `time`, or `end`.
  size_t first_after(size_t begin, size_t end, Time time) const {
    if (latest_ <= time) return end;
    for (size_t at = begin; at < end;) {
      const size_t block = at / kBlockBytes;
      if (times_->any[block] <= time) {
        at = (block + 1) * kBlockBytes;
      } else if (times_->whole[block] > time || times_->byte[at] > time) {
        return at;
      } else {
        ++at;
      }
    }
    return end;
  }

 private:
  struct Times {
    Time any[kUbBytes / kBlockBytes], whole[kUbBytes / kBlockBytes], byte[kUbBytes];
  };

  Time latest_ = 0;
  // calloc leaves untouched pages unmapped.
  std::unique_ptr<Times, void (*)(void*)> times_{static_cast<Times*>(std::calloc(1, sizeof(Times))), std::free};
};

}  // namespace ascend_sim
