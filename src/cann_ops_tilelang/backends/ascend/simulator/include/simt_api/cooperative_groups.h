// Stands in for CANN's groups of threads, as far as T.sync_warp uses them.
#pragma once

#include "simt_api/asc_simt.h"

namespace cooperative_groups {

struct coalesced_threads {
  void sync() const { asc_activemask(); }
};

}  // namespace cooperative_groups
