#pragma once

// Vectors of a size unknown at compile time cannot be members of a struct.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#include <hwy/highway.h>

#include <algorithm>

#include "core/portable.hpp"

#define SUMEXP_HAS_AVX512 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3)
#define SUMEXP_HAS_AVX2 (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2)

// A Highway vector as the value type of ops/.
namespace sumexp::host::SUMEXP_TARGET {

namespace hn = hwy::HWY_NAMESPACE;

template <class T>
using Tag = hn::ScalableTag<T>;
template <class T>
inline constexpr int kLanes = static_cast<int>(hn::MaxLanes(Tag<T>()));

template <class T>
struct VectorMask {
  hn::Mask<Tag<T>> raw;

  SUMEXP_INLINE VectorMask operator&&(VectorMask other) const { return {hn::And(raw, other.raw)}; }
  SUMEXP_INLINE VectorMask operator||(VectorMask other) const { return {hn::Or(raw, other.raw)}; }
  SUMEXP_INLINE VectorMask operator!() const { return {hn::Not(raw)}; }
};

template <class T>
struct Vector {
  using Scalar = T;
  using Raw = hn::Vec<Tag<T>>;

  Raw raw;

  Vector() = default;
  SUMEXP_INLINE Vector(Raw raw) : raw(raw) {}  // NOLINT(google-explicit-constructor)
  SUMEXP_INLINE explicit Vector(T value) : raw(hn::Set(Tag<T>(), value)) {}

  SUMEXP_INLINE Vector operator-() const { return hn::Neg(raw); }
  SUMEXP_INLINE Vector operator+(Vector other) const { return hn::Add(raw, other.raw); }
  SUMEXP_INLINE Vector operator-(Vector other) const { return hn::Sub(raw, other.raw); }
  SUMEXP_INLINE Vector operator*(Vector other) const { return hn::Mul(raw, other.raw); }
  SUMEXP_INLINE Vector operator/(Vector other) const { return hn::Div(raw, other.raw); }
  SUMEXP_INLINE VectorMask<T> operator==(Vector other) const { return {hn::Eq(raw, other.raw)}; }
  SUMEXP_INLINE VectorMask<T> operator!=(Vector other) const { return !(*this == other); }
  SUMEXP_INLINE VectorMask<T> operator<(Vector other) const { return {hn::Lt(raw, other.raw)}; }
  SUMEXP_INLINE VectorMask<T> operator>(Vector other) const { return other < *this; }
  SUMEXP_INLINE VectorMask<T> operator<=(Vector other) const { return {hn::Le(raw, other.raw)}; }
  SUMEXP_INLINE VectorMask<T> operator>=(Vector other) const { return other <= *this; }
};

template <class T>
SUMEXP_INLINE Vector<T> select(VectorMask<T> condition, Vector<T> yes, Vector<T> no) {
  return hn::IfThenElse(condition.raw, yes.raw, no.raw);
}

template <class T>
SUMEXP_INLINE bool all_lanes(VectorMask<T> condition) {
  return hn::AllTrue(Tag<T>(), condition.raw);
}

template <class T>
SUMEXP_INLINE Vector<T> max(Vector<T> a, Vector<T> b) {
  return hn::Max(a.raw, b.raw);
}

template <class T>
SUMEXP_INLINE Vector<T> min(Vector<T> a, Vector<T> b) {
  return hn::Min(a.raw, b.raw);
}

template <class T>
SUMEXP_INLINE Vector<T> abs(Vector<T> value) {
  return hn::Abs(value.raw);
}

template <class T>
SUMEXP_INLINE Vector<T> fma(Vector<T> a, Vector<T> b, Vector<T> c) {
  return hn::MulAdd(a.raw, b.raw, c.raw);
}

template <class T>
SUMEXP_INLINE Vector<T> reciprocal(Vector<T> value) {
  return Vector<T>(T{1}) / value;
}

template <class T>
SUMEXP_INLINE T max_of_lanes(Vector<T> value) {
  return hn::GetLane(hn::MaxOfLanes(Tag<T>(), value.raw));
}

template <class T>
SUMEXP_INLINE T sum_of_lanes(Vector<T> value) {
  return hn::GetLane(hn::SumOfLanes(Tag<T>(), value.raw));
}

// 0, 1, 2 and so on.
template <class T>
SUMEXP_INLINE Vector<T> lane_numbers() {
  return hn::Iota(Tag<T>(), 0);
}

template <class T>
SUMEXP_INLINE VectorMask<T> first_lanes(int count) {
  return {hn::FirstN(Tag<T>(), count)};
}

// A bit for each lane, the first lowest.
template <class T>
SUMEXP_INLINE std::uint64_t lane_bits(VectorMask<T> mask) {
  std::uint64_t bits = 0;
  hn::StoreMaskBits(Tag<T>(), mask.raw, reinterpret_cast<std::uint8_t*>(&bits));
  return bits;
}

// How much of a vector a load or store touches. A partial load fills the other lanes with zeros.
struct Whole {};
struct Partial {
  int count;
};

template <class T>
SUMEXP_INLINE Vector<T> load(const T* source, Whole /*span*/ = {}) {
  return hn::LoadU(Tag<T>(), source);
}

template <class T>
SUMEXP_INLINE void store(Vector<T> value, T* destination, Whole /*span*/ = {}) {
  hn::StoreU(value.raw, Tag<T>(), destination);
}

// For processors without masked moves. A loop up to `count` would become a call of memcpy.
template <int kMost, class T>
SUMEXP_INLINE void copy_first_lanes(const T* source, T* destination, int count) {
  for (int i = 0; i < kMost; ++i) {
    if (i < count) destination[i] = source[i];
  }
}

template <class T>
SUMEXP_INLINE Vector<T> load(const T* source, Partial span) {
#if SUMEXP_HAS_AVX2
  return hn::MaskedLoad(first_lanes<T>(span.count).raw, Tag<T>(), source);
#else
  T lanes[kLanes<T>] = {};
  copy_first_lanes<kLanes<T>>(source, lanes, span.count);
  return load(lanes);
#endif
}

template <class T>
SUMEXP_INLINE void store(Vector<T> value, T* destination, Partial span) {
#if SUMEXP_HAS_AVX2
  hn::BlendedStore(value.raw, first_lanes<T>(span.count).raw, Tag<T>(), destination);
#else
  T lanes[kLanes<T>];
  store(value, lanes);
  copy_first_lanes<kLanes<T>>(lanes, destination, span.count);
#endif
}

// Calls `body(index, span)` for the vectors that cover [0, count).
template <class T, class Body>
SUMEXP_INLINE void for_each_vector(int count, Body body) {
  int index = 0;
  for (; index + kLanes<T> <= count; index += kLanes<T>) body(index, Whole{});
  if (index < count) body(index, Partial{count - index});
}

}  // namespace sumexp::host::SUMEXP_TARGET
