#pragma once

#include <array>
#include <utility>

#include "rows/cpu/tiling.hpp"
#include "rows/cpu/vector/strip.hpp"
#include "rows/row_ops.hpp"

// The kernels' loops take a batch of neighbouring vectors at once. These share the bookkeeping, and their long chains
// of arithmetic overlap. Along rows a batch lies in one strip, and across rows it has a vector of each of several.
namespace sumexp::host::SUMEXP_TARGET {

template <class Rows>
inline constexpr int kBatch = SUMEXP_HAS_AVX512 || (SUMEXP_HAS_AVX2 && Rows::kAlong) ? 4
                              : SUMEXP_HAS_AVX2                                      ? 2
                                                                                     : 1;
// Of a batch, the vectors in each strip.
template <class Rows>
inline constexpr int kDepth = Rows::kAlong ? kBatch<Rows> : 1;

template <int kCount, class Make>
SUMEXP_INLINE auto array_of(Make make) {
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>)
             SUMEXP_INLINE_LAMBDA { return std::array{make(kIndex)...}; }(std::make_integer_sequence<int, kCount>());
}

// Neighbouring strips that a loop walks together. `span` is that of their vectors, but for the tail of a row.
template <class Rows, int kCount, class Span>
struct Band {
  SUMEXP_INLINE const Rows& operator[](int index) const { return strips[index]; }

  template <class Fields, class Element>
  [[nodiscard]] SUMEXP_INLINE std::array<Fields, kCount> per_strip(Plane<Element> plane) const {
    return array_of<kCount>([&](int i) SUMEXP_INLINE_LAMBDA { return strips[i].template per_row<Fields>(plane); });
  }

  std::array<Rows, kCount> strips;
  Span span;
};

// Calls `body(band)` with bands that cover the tile.
template <class Rows, bool kBatches = true, class Body>
SUMEXP_INLINE void for_each_band(const Tile<typename Rows::T>& tile, Body body) {
  constexpr int kStrips = kBatches ? kBatch<Rows> / kDepth<Rows> : 1;
  int row = 0;
  const auto strip = [&](int i) SUMEXP_INLINE_LAMBDA { return Rows(tile, row + i * Rows::kRows); };
  // AVX-512 takes a partial vector as fast as a whole one, so single strips need no code for both.
  if constexpr (Rows::kAlong || kStrips > 1 || !SUMEXP_HAS_AVX512) {
    for (; row + kStrips * Rows::kRows <= tile.rows; row += kStrips * Rows::kRows) {
      body(Band<Rows, kStrips, Whole>{array_of<kStrips>(strip), {}});
    }
  }
  if constexpr (kStrips * Rows::kRows > 1) {
    for (; row < tile.rows; row += Rows::kRows) body(Band<Rows, 1, Partial>{{strip(0)}, strip(0).lanes()});
  }
}

template <int kCount>
using Count = std::integral_constant<int, kCount>;

// Calls `body(depth, index, span)` for the vectors of a band's strips from `index` on, one of each at a time.
template <class Rows, int kStrips, class Span, class Body>
SUMEXP_INLINE void for_each_single(const Band<Rows, kStrips, Span>& band, int index, Body body) {
  for (; index < band[0].whole(); index += Rows::kStep) body(Count<1>(), index, band.span);
  if constexpr (Rows::kStep > 1) {
    if (index < band[0].visible()) body(Count<1>(), index, Partial{band[0].visible() - index});
  }
}

// The same for all of them, in batches as far as those go.
template <class Rows, int kStrips, class Span, class Body>
SUMEXP_INLINE void for_each_batch(const Band<Rows, kStrips, Span>& band, Body body) {
  constexpr int kStride = kDepth<Rows> * Rows::kStep;
  int index = 0;
  if constexpr (kDepth<Rows> > 1) {
    for (; index + kStride <= band[0].whole(); index += kStride) body(Count<kDepth<Rows>>(), index, Whole{});
  }
  for_each_single(band, index, body);
}

// Calls `visitor.operator()<Strip>()` with the strip type that serves an operation under a tiling.
template <class T, class Visitor>
auto visit_strip(RowOp op, const Tiling& tiling, Visitor visitor) {
  return ops::visit(op, [&]<class Op>(Op) {
    const auto stored_as = [&]<class Stored>(Stored) {
      return tiling.along ? visitor.template operator()<Strip<Op, T, true, Stored>>()
                          : visitor.template operator()<Strip<Op, T, false, Stored>>();
    };
    if constexpr (std::derived_from<Op, ops::BackwardOp> && std::same_as<T, float> && kHasFloat16) {
      if (tiling.stored == DType::float16) return stored_as(Float16());
      if (tiling.stored == DType::bfloat16) return stored_as(BFloat16());
    }
    return stored_as(T());
  });
}

}  // namespace sumexp::host::SUMEXP_TARGET
