// SS, the small memory through which the scalar code of the Cube and of its vector cores exchanges words.
#include "core.h"

namespace ascend_sim {

uint8_t* ssbuf_base() { return ai_core->ss.data(); }

void check_ss_element(Access access, const void* address, size_t bytes) {
  issue(PIPE_S);
  Memory& ss = ai_core->ss;
  ss.require_alignment(ss.offset_of(address), bytes);
  ss.access(access, PIPE_S, ss.offset_of(address), bytes);
}

}  // namespace ascend_sim
