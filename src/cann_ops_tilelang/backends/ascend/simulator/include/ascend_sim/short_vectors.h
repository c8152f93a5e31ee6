// The vectors of two and four elements that one SIMT thread works on.
#pragma once

#include "ascend_sim/types.h"

namespace ascend_sim {

template <typename T>
struct alignas(2 * sizeof(T)) Pair {
  T x, y;

  friend Pair operator+(Pair a, Pair b) { return {T(a.x + b.x), T(a.y + b.y)}; }
  friend Pair operator-(Pair a, Pair b) { return {T(a.x - b.x), T(a.y - b.y)}; }
  friend Pair operator*(Pair a, Pair b) { return {T(a.x * b.x), T(a.y * b.y)}; }
  friend Pair operator/(Pair a, Pair b) { return {T(a.x / b.x), T(a.y / b.y)}; }
};

template <typename T>
struct alignas(4 * sizeof(T)) Quad {
  T x, y, z, w;
};

using float2 = Pair<float>;
using float4 = Quad<float>;
using int2 = Pair<int32_t>;
using int4 = Quad<int32_t>;
using uint2 = Pair<uint32_t>;
using uint4 = Quad<uint32_t>;

inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int2 make_int2(int32_t x, int32_t y) { return {x, y}; }
inline int4 make_int4(int32_t x, int32_t y, int32_t z, int32_t w) { return {x, y, z, w}; }
inline uint2 make_uint2(uint32_t x, uint32_t y) { return {x, y}; }
inline uint4 make_uint4(uint32_t x, uint32_t y, uint32_t z, uint32_t w) { return {x, y, z, w}; }

}  // namespace ascend_sim
