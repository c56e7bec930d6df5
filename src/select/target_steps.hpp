#pragma once

#include <cmath>

#include "core/convert.hpp"
#include "core/value.hpp"
#include "rows/problem.hpp"
#include "sumexp/context.hpp"

namespace sumexp {

// The small steps around the row kernels when a row has several targets. Each is a loop over independent items, the
// same on both back ends.
struct TargetSteps {
  enum class Step : std::uint8_t { choose_leader, gather, zero_ignored, sum_upstream, scatter };
  enum Array : std::uint8_t {
    // One value a class.
    kLogits,
    kClassMask,
    kGradient,
    // One value a target.
    kTargets,
    kPicked,        // its logit, or -inf if it is hidden or in another shard
    kShardsPicked,  // the same from each of `shards` shards
    kLogp,
    kLogpGrad,
    kDense,      // the gradient that its class would get if it were no target
    kClassSum,   // at a class's first target: the sum of kLogpGrad over all targets of that class
    kHashTable,  // twice as long: a hash table of those first targets, with -1 for a free entry
    // One value a row.
    kTemperatures,
    kLeader,  // the one target that the row kernels see
    kRowSum,  // of kLogpGrad
    kAtPeak,  // how many places are at the peak, from the row's state
    kEntropy,
    kEntropyGrad,
    kArrays,
  };

  Step step = Step::gather;
  std::int64_t targets = 0;  // a row
  std::int64_t width = 0;
  std::int64_t shards = 0;
  std::int64_t shard_stride = 0;
  RowSettings settings;
  Dims rows;
  RowOperand arrays[kArrays];

  [[nodiscard]] SUMEXP_INLINE std::int64_t items_a_row() const {
    if (step == Step::choose_leader || step == Step::sum_upstream) return 1;
    return step == Step::scatter ? 2 * targets : targets;
  }

  SUMEXP_INLINE void operator()(std::int64_t item) const {
    const std::int64_t row = item / items_a_row();
    const std::int64_t k = item % items_a_row();
    switch (step) {
      case Step::choose_leader: return choose_leader(row);
      case Step::gather: return store(kPicked, row, k, picked(row, k));
      case Step::zero_ignored: return target(row, k) == settings.ignore_index ? store(kLogp, row, k, 0) : void();
      case Step::sum_upstream: return sum_upstream(row);
      case Step::scatter: return scatter(row, at<std::int64_t>(kHashTable, row, k));
    }
  }

 private:
  [[nodiscard]] SUMEXP_INLINE std::int64_t offset(Array array, std::int64_t row, std::int64_t k) const {
    std::int64_t sum = k * arrays[array].axis_stride;
    int d = 0;
    SUMEXP_NO_UNROLL
    for (; d + 1 < rows.size(); row /= rows[d++]) sum += row % rows[d] * arrays[array].strides[d];
    return sum + row * arrays[array].strides[d];
  }
  template <class T>
  [[nodiscard]] SUMEXP_INLINE T& at(Array array, std::int64_t row, std::int64_t k = 0) const {
    return static_cast<T*>(arrays[array].data)[offset(array, row, k)];
  }
  template <class T = double>
  [[nodiscard]] SUMEXP_INLINE T load(Array array, std::int64_t row, std::int64_t k = 0) const {
    return load_as<T>(arrays[array].data, arrays[array].dtype, offset(array, row, k));
  }
  SUMEXP_INLINE void store(Array array, std::int64_t row, std::int64_t k, double value) const {
    store_floating(arrays[array].data, arrays[array].dtype, offset(array, row, k), value);
  }
  [[nodiscard]] SUMEXP_INLINE std::int64_t target(std::int64_t row, std::int64_t k) const {
    return load<std::int64_t>(kTargets, row, k);
  }
  [[nodiscard]] SUMEXP_INLINE bool is_bad(std::int64_t index) const {
    return index != settings.ignore_index && (index < 0 || index >= settings.classes);
  }
  // Where a class lies in this shard's row, or -1 if it is elsewhere or hidden.
  [[nodiscard]] SUMEXP_INLINE std::int64_t place_of(std::int64_t row, std::int64_t index) const {
    if (index < settings.first_class || index >= settings.first_class + width) return -1;
    const std::int64_t place = index - settings.first_class;
    if (!arrays[kClassMask]) return place;
    if (is_floating(arrays[kClassMask].dtype)) return load(kClassMask, row, place) != 0 ? place : -1;
    return load<std::int64_t>(kClassMask, row, place) != 0 ? place : -1;
  }

  // The leader is ignored only if all targets are, and out of range if any is, so the row kernels treat both cases.
  SUMEXP_INLINE void choose_leader(std::int64_t row) const {
    std::int64_t leader = settings.ignore_index;
    for (std::int64_t k = 0; k < targets && !is_bad(leader); ++k) {
      const std::int64_t index = target(row, k);
      if (leader == settings.ignore_index || is_bad(index)) leader = index;
    }
    at<std::int64_t>(kLeader, row) = leader;
  }

  [[nodiscard]] SUMEXP_INLINE double picked(std::int64_t row, std::int64_t k) const {
    const std::int64_t index = target(row, k);
    if (is_bad(index)) return ops::kNaN;
    const std::int64_t place = shards == 0 ? place_of(row, index) : -1;
    double logit = place < 0 ? -ops::kInfinity : load(kLogits, row, place);
    const RowOperand& given = arrays[kShardsPicked];
    for (std::int64_t shard = 0; shard < shards && logit == -ops::kInfinity; ++shard) {
      logit = load_as<double>(given.data, given.dtype, offset(kShardsPicked, row, k) + shard * shard_stride);
    }
    return logit;
  }

  // One thread adds a row's gradients in order, so that runs repeat. The table finds duplicates in linear time.
  SUMEXP_INLINE void sum_upstream(std::int64_t row) const {
    const std::int64_t entries = 2 * targets;
    auto* const table = &at<std::int64_t>(kHashTable, row);
    for (std::int64_t entry = 0; entry < entries; ++entry) table[entry] = -1;
    double sum = 0;
    for (std::int64_t k = 0; k < targets; ++k) {
      const std::int64_t index = target(row, k);
      if (index == settings.ignore_index) continue;
      auto entry = static_cast<std::int64_t>((static_cast<std::uint64_t>(index) * 0x9e3779b97f4a7c15 >> 24) % entries);
      while (table[entry] >= 0 && target(row, table[entry]) != index) entry = entry + 1 < entries ? entry + 1 : 0;
      const double grad = load(kLogpGrad, row, k);
      if (table[entry] < 0) {
        table[entry] = k;
        at<double>(kClassSum, row, k) = grad;
      } else {
        at<double>(kClassSum, row, table[entry]) += grad;
      }
      sum += grad;
    }
    at<double>(kRowSum, row) = sum;
  }

  // Overwrites the gradient at a target's class, since adding to a rounded half would lose grad * (1 - p).
  SUMEXP_INLINE void scatter(std::int64_t row, std::int64_t k) const {
    const std::int64_t place = k < 0 ? -1 : place_of(row, target(row, k));
    if (place < 0) return;
    const double logit = load(kPicked, row, k);
    const double squashed = settings.softcap > 0 && std::isfinite(logit) ? std::tanh(logit / settings.softcap) : 0;
    const double temperature = arrays[kTemperatures] ? load(kTemperatures, row) : settings.temperature;
    const double slope = (1 - squashed * squashed) / temperature;
    const double own = at<double>(kClassSum, row, k);
    const double logp = load(kLogp, row, k);
    const bool row_is_empty = logp == -ops::kInfinity && load(kAtPeak, row) == 0;
    if (row_is_empty) return store(kGradient, row, place, 0);
    if (logp < -1) return store(kGradient, row, place, load(kDense, row, k) + own * slope);
    // Near p = 1 those two terms cancel, but logp still has 1 - p to full precision.
    double others = at<double>(kRowSum, row) - own;
    if (arrays[kEntropyGrad]) others += ops::times_or_zero(load(kEntropyGrad, row), logp + load(kEntropy, row));
    const double sum = ops::times_or_zero(-own, std::expm1(logp)) - ops::times_or_zero(others, std::exp(logp));
    store(kGradient, row, place, ops::times_or_zero(sum, slope));
  }
};

namespace gpu {
void run_target_step(const TargetSteps& steps, std::int64_t items, Device device, const Context& context);
}

}  // namespace sumexp
