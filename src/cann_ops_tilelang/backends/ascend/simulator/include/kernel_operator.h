// Generated code includes CANN's C++ API only for the square root in utils/std/cmath.h.
#pragma once
