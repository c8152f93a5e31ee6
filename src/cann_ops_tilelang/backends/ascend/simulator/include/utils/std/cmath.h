// Stands in for CANN's scalar mathematics.
#pragma once

#include "ascend_sim/math.h"
