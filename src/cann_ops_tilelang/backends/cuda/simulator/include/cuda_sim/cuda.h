// What every simulated kernel sees of CUDA and of TileLang's templates. instrument.py adds the other headers where a
// source needs them. Anything that none of them has fails to compile, and is reported as not modelled.
#pragma once

#include "cuda_sim/arithmetic.h"
#include "cuda_sim/threads.h"

#define asm static_assert(false, "inline PTX is not modelled");
#define __asm__ asm
