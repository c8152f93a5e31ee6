// The vectors of two and four elements that one SIMT thread works on.
#pragma once

#include "ascend_sim/types.h"

namespace ascend_sim {

// A cast of a whole vector may keep its bits or convert its elements. Between integers of one width, the two agree.
template <typename To, typename From>
To cast_whole(const From& vector) {
  using Element = decltype(vector.x);
  using Target = decltype(To::x);
  static_assert(std::is_integral_v<Element> && std::is_integral_v<Target> && sizeof(To) == sizeof(From),
                "a cast of a short vector between integers and floats, or two widths, is not modelled");
  return *reinterpret_cast<const To*>(&vector);
}

template <typename T>
struct alignas(2 * sizeof(T)) Pair {
  T x, y;

  template <typename U>
  explicit operator Pair<U>() const {
    return cast_whole<Pair<U>>(*this);
  }
};

template <typename T>
struct alignas(4 * sizeof(T)) Quad {
  T x, y, z, w;

  template <typename U>
  explicit operator Quad<U>() const {
    return cast_whole<Quad<U>>(*this);
  }
};

#define ASCEND_SIM_OPERATOR(op)                                          \
  template <typename T>                                                  \
  Pair<T> operator op(Pair<T> a, Pair<T> b) {                            \
    return {T(a.x op b.x), T(a.y op b.y)};                               \
  }                                                                      \
  template <typename T>                                                  \
  Quad<T> operator op(Quad<T> a, Quad<T> b) {                            \
    return {T(a.x op b.x), T(a.y op b.y), T(a.z op b.z), T(a.w op b.w)}; \
  }

ASCEND_SIM_OPERATOR(+)
ASCEND_SIM_OPERATOR(-)
ASCEND_SIM_OPERATOR(*)
ASCEND_SIM_OPERATOR(/)
ASCEND_SIM_OPERATOR(&)
ASCEND_SIM_OPERATOR(|)
ASCEND_SIM_OPERATOR(^)
ASCEND_SIM_OPERATOR(<<)
ASCEND_SIM_OPERATOR(>>)

#undef ASCEND_SIM_OPERATOR

template <typename T>
Pair<T> operator~(Pair<T> a) {
  return {T(~a.x), T(~a.y)};
}

template <typename T>
Quad<T> operator~(Quad<T> a) {
  return {T(~a.x), T(~a.y), T(~a.z), T(~a.w)};
}

#define ASCEND_SIM_VECTORS(name, T)                          \
  using name##2 = Pair<T>;                                   \
  using name##4 = Quad<T>;                                   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }

ASCEND_SIM_VECTORS(float, float)
ASCEND_SIM_VECTORS(int, int32_t)
ASCEND_SIM_VECTORS(uint, uint32_t)
ASCEND_SIM_VECTORS(ushort, uint16_t)

#undef ASCEND_SIM_VECTORS

using uint1 = uint32_t;  // TileLang keeps two 16-bit floats in it

}  // namespace ascend_sim
