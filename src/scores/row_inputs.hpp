#pragma once

#include <algorithm>
#include <cstdint>

#include "core/convert.hpp"
#include "core/value.hpp"
#include "rows/problem.hpp"

namespace sumexp::ops {

// A score is key * scale, where key = gain * capped(x) + bias. Without a bias the gain is a power of two, so keys
// are exact, and the row's peak is subtracted before anything is rounded or can overflow.
template <class V>
struct Scaling {
  V gain;   // NaN marks a row with a bad temperature or target, and makes all of it NaN
  V scale;  // positive
  V scale_log2;

  // The derivative of the score in the capped x.
  [[nodiscard]] SUMEXP_INLINE V slope() const { return gain * scale; }
};

// Computes in T's precision, so pass a double where there is one.
template <class V, class T>
SUMEXP_INLINE Scaling<V> scaling_for(T temperature, T sign, bool has_bias) {
  const T inverse = min(max(1 / temperature, static_cast<T>(kTiny<V>)), static_cast<T>(kHighest<V> / 2));
  // Halved keys differ by a finite amount, which a temperature above 1 would bring back into range.
  const T exact_gain = temperature > 1 ? T(0.5) : T(1);
  const T scale = has_bias ? T(1) : temperature > 1 ? 2 * inverse : inverse;
  const bool is_valid = temperature > 0 && temperature < static_cast<T>(kInfinity);
  return {constant<V>(is_valid ? sign * (has_bias ? inverse : exact_gain) : static_cast<T>(kNaN)), constant<V>(scale),
          constant<V>(scale * static_cast<T>(kLog2E))};
}

template <class V>
struct Cap {
  V limit;
  V inverse;  // 0 if there is no cap
};

template <class V>
SUMEXP_INLINE Cap<V> cap_at(double softcap) {
  const double limit = min(max(softcap, kTiny<V>), 1 / kTiny<V>);
  return {constant<V>(limit), constant<V>(softcap == 0 ? 0 : 1 / limit)};
}

// RowSettings in the accumulator's precision, worked out once a call.
template <class V>
struct Constants {
  Scaling<V> scaling;  // unless each row has a temperature
  V sign;
  Cap<V> caps[2];  // of kScores and kFirst
  V sink;          // unless each row has one
  V empty_value;   // 0 or NaN: the probabilities of a row with nothing to sum
  V target_share;
  V smoothing_share;  // of each class
  V classes;
  V z_loss;
  V result_sign;
  V factor;
  V gradient_of_first;  // 1 or 0
  V shares[2];          // of p and q in a mixture; positive
};

template <class V>
SUMEXP_INLINE Constants<V> constants_for(const RowProblem& problem) {
  const RowSettings& settings = problem.settings;
  return {scaling_for<V>(settings.temperature, settings.sign, settings.biased),
          constant<V>(settings.sign),
          {cap_at<V>(settings.softcap), cap_at<V>(settings.first_softcap)},
          constant<V>(settings.sink),
          constant<V>(settings.empty_is_zero ? 0 : kNaN),
          constant<V>(1 - settings.label_smoothing),
          constant<V>(settings.label_smoothing / max(static_cast<double>(settings.classes), 1.0)),
          constant<V>(static_cast<double>(settings.classes)),
          constant<V>(settings.z_loss),
          constant<V>(settings.result_sign),
          constant<V>(settings.factor),
          constant<V>(settings.gradient_of_first ? 1 : 0),
          {constant<V>(max(settings.beta, kTiny<V>)), constant<V>(1 - settings.beta)}};
}

// What an operation knows of a row before it reads any place.
template <class V>
struct RowInputs {
  Scaling<V> scaling;
  V sink;  // a score, not a key; -inf for none
  V target_weight;
  V upstream;
  V second_upstream;
};

// Places [begin, end) of a row, or of a piece of one.
struct Range {
  int begin;
  int end;
};

// Places outside [begin, end) are hidden, and need not be read. An ignored row has none, and its results are 0.
struct RowExtent {
  std::int64_t begin;
  std::int64_t end;     // not below `begin`
  std::int64_t target;  // a place in the row; outside it if another shard holds the target, or there is none
  bool ignored;

  // The visible ones among `count` places from `first` on, counted from there.
  [[nodiscard]] SUMEXP_INLINE Range among(std::int64_t first, int count) const {
    const auto clip = [&](std::int64_t place) {
      return static_cast<int>(std::clamp<std::int64_t>(place - first, 0, count));
    };
    return {clip(begin), clip(end)};
  }
};

template <class T>
SUMEXP_INLINE T class_weight_of(std::int64_t target, const RowSettings& settings) {
  if (!settings.class_weight || target < 0 || target >= settings.classes) return 1;
  return load_as<T>(settings.class_weight.data, settings.class_weight.dtype, target * settings.class_weight_stride);
}

// What a target adds to the divisor of a mean.
SUMEXP_INLINE double mean_weight_of(std::int64_t target, const RowSettings& settings) {
  return target == settings.ignore_index ? 0 : class_weight_of<double>(target, settings);
}

// In the next two, `row` stands for one row of a RowProblem: has(slot), offset(slot) and load<T>(slot).
// It has kQuery if the settings have a window.

template <class Row>
SUMEXP_INLINE RowExtent read_extent(const Row& row, const RowSettings& settings) {
  RowExtent extent{0, settings.length, -1, false};
  const auto clip = [&](std::int64_t place) { return std::clamp<std::int64_t>(place, 0, extent.end); };
  if (row.has(kLengths)) extent.end = clip(row.template load<std::int64_t>(kLengths));
  if (row.has(kQuery)) {
    extent.end = clip(settings.window_end + row.offset(kQuery));
    extent.begin = clip(settings.window_begin + row.offset(kQuery));
  }
  if (row.has(kTarget)) {
    const auto target = row.template load<std::int64_t>(kTarget);
    if (target == settings.ignore_index) return {0, 0, -1, true};
    extent.target = (target < 0 ? -1 : target) - settings.first_class;
  }
  return extent;
}

template <class T, class Row>
SUMEXP_INLINE RowInputs<T> read_inputs(const Row& row, const RowExtent& extent, const RowSettings& settings,
                                       const Constants<T>& constants) {
  RowInputs<T> inputs{constants.scaling, constants.sink, 1, constants.factor, 0};
  if (row.has(kTemperature)) {
    inputs.scaling = scaling_for<T>(row.template load<T>(kTemperature), constants.sign, settings.biased);
  }
  if (row.has(kSink)) inputs.sink = row.template load<T>(kSink);
  if (row.has(kTarget)) {
    const std::int64_t target = extent.target + settings.first_class;
    if (target < 0 || target >= settings.classes) inputs.scaling.gain = static_cast<T>(kNaN);
    inputs.target_weight = class_weight_of<T>(target, settings);
  }
  if (row.has(kUpstream)) inputs.upstream = times_or_zero(row.template load<T>(kUpstream), inputs.upstream);
  if (row.has(kSecondUpstream)) inputs.second_upstream = row.template load<T>(kSecondUpstream);
  return inputs;
}

// Once a call: takes the divisor, which may be on the device, into the factor of the upstream gradients.
template <class T>
SUMEXP_INLINE T divided_factor(T factor, const RowSettings& settings) {
  return settings.divisor ? factor / load_as<T>(settings.divisor.data, settings.divisor.dtype, 0) : factor;
}

}  // namespace sumexp::ops
