// The unit flags of L0C. A product waits until a fractal is empty and may mark it full; the fixpipe does the opposite.
#include "fractals.h"

namespace ascend_sim {

void pass_unit_flags(pipe_t pipe, int mode, size_t offset, size_t bytes) {
  if (mode == kNoUnitFlag) return;
  if (mode != kKeepUnitFlag && mode != kUpdateUnitFlag) fail("undefined", "", "%d is not a unit flag's mode", mode);
  for (size_t fractal = offset / kSumFractalBytes; fractal * kSumFractalBytes < offset + bytes; ++fractal) {
    UnitFlag& flag = ai_core->unit_flags[fractal];
    if (flag.is_full != (pipe == PIPE_FIX)) {
      const size_t at = fractal * kSumFractalBytes;
      fail("deadlock", ai_core->l0c.buffer_at(at), "%s waits for the unit flag of %s, which %s", kPipeNames[pipe],
           ai_core->l0c.place(at).c_str(), pipe == PIPE_FIX ? "no product has set" : "the fixpipe has not cleared");
    }
    merge(core->known[pipe], flag.clock);
    if (mode == kUpdateUnitFlag) {
      flag = {!flag.is_full, core->known[pipe]};
      flag.clock[core->agent(pipe)] = now;
    }
  }
}

}  // namespace ascend_sim
