// All that a simulated kernel sees of CUDA and of TileLang's templates. Anything else fails to compile, as unmodelled.
#pragma once

#include "cuda_sim/arithmetic.h"
#include "cuda_sim/cooperation.h"
#include "cuda_sim/copies.h"

#define asm static_assert(false, "inline PTX is not modelled");
