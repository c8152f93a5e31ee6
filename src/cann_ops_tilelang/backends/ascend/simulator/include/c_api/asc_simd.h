// Stands in for CANN's C API. The model defines what is declared here; docs/simulator.md names the sources.
#pragma once

#include "ascend_sim/core_api.h"
#include "ascend_sim/cube_api.h"
#include "ascend_sim/register_api.h"
