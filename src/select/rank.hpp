#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "ops/softmax/math.hpp"
#include "sumexp/selection.hpp"

// Top-k folds a row as LogSoftmax does. Each back end selects the places its own way, in the order defined here.
namespace sumexp::ops {

// Higher ranks come first, and the lower index among equals: NaN, the keys from +inf to -inf, then hidden places.
template <class T>
using Rank = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

// The key of a rank. It is NaN for that of NaN or a hidden place.
template <class T>
SUMEXP_INLINE T key_of_rank(Rank<T> rank) {
  constexpr Rank<T> kSign = Rank<T>{1} << (8 * sizeof(T) - 1);
  return std::bit_cast<T>((rank & kSign) != 0 ? rank ^ kSign : ~rank);
}

// An ordinal is a place's key in a form whose bits give its rank: zero and NaN are positive, there is one NaN, and a
// hidden place has all bits set.
template <class T>
SUMEXP_INLINE T ordinal_of(const Place<T>& place) {
  const T key = place.key + T(0);
  const T visible = key != key ? key_of_rank<T>(~Rank<T>{0}) : key;
  return place.hidden ? key_of_rank<T>(0) : visible;
}

template <class T>
SUMEXP_INLINE Rank<T> rank_of_ordinal(T ordinal) {
  constexpr int kSignBit = 8 * sizeof(T) - 1;
  const auto bits = std::bit_cast<std::make_signed_t<Rank<T>>>(ordinal);
  return bits ^ (bits >> kSignBit | Rank<T>{1} << kSignBit);
}

// The value for a selected place. `state` is the row's, or to renormalize, that of the k selected places.
template <class T>
SUMEXP_INLINE T topk_value(Place<T> place, const State<LogSoftmax, T>& state, RowInputs<T> inputs,
                           const Constants<T>& constants, const Selection& selection) {
  if (selection.renormalize) inputs.sink = constant<T>(-kInfinity);
  weigh(place, state, inputs.scaling);
  if (selection.log) return emit_or_hide<LogSoftmax>(LogSoftmax::finish(state, inputs, constants), place, constants);
  const Normalizer<T> normalizer = normalizer_of(state, inputs, constants);
  return emit_or_hide<Softmax>(Softmax::Row<T>{{normalizer.sink_probability}, normalizer.inverse}, place, constants);
}

}  // namespace sumexp::ops
