#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "ops/softmax/math.hpp"

// Top-k folds a row as LogSoftmax does. Each back end selects the places its own way, in the order defined here.
namespace sumexp::ops {

template <class T>
using Rank = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

// Higher ranks come first, and the lower index among equals: NaN, the keys from +inf to -inf, then hidden places.
template <class T>
SUMEXP_INLINE Rank<T> rank_of(const Place<T>& place) {
  constexpr Rank<T> kSign = Rank<T>{1} << (8 * sizeof(T) - 1);
  if (place.hidden) return 0;
  if (place.key != place.key) return ~Rank<T>{0};
  const auto bits = std::bit_cast<Rank<T>>(place.key + T(0));  // the sum turns -0 into +0
  return (bits & kSign) != 0 ? ~bits : bits | kSign;
}

// The key of a rank. It is NaN for that of NaN or a hidden place.
template <class T>
SUMEXP_INLINE T key_of_rank(Rank<T> rank) {
  constexpr Rank<T> kSign = Rank<T>{1} << (8 * sizeof(T) - 1);
  return std::bit_cast<T>((rank & kSign) != 0 ? rank ^ kSign : ~rank);
}

// The value for a selected place. `state` is the row's, or to renormalize, that of the k selected places.
template <class T>
SUMEXP_INLINE T topk_value(Place<T> place, const State<LogSoftmax, T>& state, const RowInputs<T>& inputs,
                           const Constants<T>& constants, bool log) {
  weigh(place, state, inputs.scaling);
  if (log) return emit_or_hide<LogSoftmax>(LogSoftmax::finish(state, inputs, constants), place, constants);
  const Softmax::Row<T> row{inverse_total(SplitTotal::total(state.sums()), constants)};
  return emit_or_hide<Softmax>(row, place, constants);
}

}  // namespace sumexp::ops
