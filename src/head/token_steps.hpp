#pragma once

#include "head/token_rows.hpp"
#include "ops/token_logprobs/math.hpp"
#include "sumexp/context.hpp"

// A head's small steps for each token, the same on both back ends.
namespace sumexp {

// One or several values for each token.
struct TokenValues : Buffer {
  TokenValues() = default;
  explicit TokenValues(const View& view)
      : Buffer(buffer_of(view)),
        count(view.rank() > 1 ? view.shape()[1] : 1),
        strides{view.rank() > 0 ? view.strides()[0] : 0, view.rank() > 1 ? view.strides()[1] : 0} {}

  template <class T>
  [[nodiscard]] SUMEXP_INLINE T at(std::int64_t token, std::int64_t k) const {
    return load_as<T>(data, dtype, token * strides[0] + k * strides[1]);
  }

  std::int64_t count = 0;
  std::int64_t strides[2] = {};
};

struct TokenListing {
  // A token with no targets at all still has an entropy.
  [[nodiscard]] SUMEXP_INLINE bool keeps(std::int64_t token) const {
    for (std::int64_t k = 0; k < marks.count; ++k) {
      if (marks.at<std::int64_t>(token, k) != ignored) return true;
    }
    return marks.count == 0;
  }

  TokenValues marks;
  std::int64_t ignored;
  std::int64_t tokens;
  std::int64_t* listed;  // if packed, followed by their number
  bool packs;
};

// Copies rows between a packed matrix and the listed rows of a whole one. For -1 it reads zeros and writes nothing.
struct RowCopy {
  const std::int64_t* listed;
  std::int64_t rows;
  std::int64_t row_bytes;
  std::byte* packed;
  std::byte* whole;
  std::int64_t whole_pitch;  // in bytes
  bool packs;
};

// The gradient in each token's temperature. A score falls with it as -score / temperature, so the gradient is a sum of
// the scores under their own gradient, which follows from the results and the first two moments of the row.
template <class T>
struct TemperatureGradient {
  SUMEXP_INLINE void operator()(std::int64_t token) const {
    using Op = ops::TokenMoments;
    const TokenRow row{rows, token};
    const ops::RowInputs<T> inputs = ops::read_inputs(row, {0, 0, 0, false}, rows.settings, constants);
    const ops::State<Op, T>& state = states.template of<Op>(token);
    const auto [inverse, log_total, logsumexp, no_sink] = ops::normalizer_of(state, inputs, constants);
    const T scale = inputs.scaling.scale;
    const T mean = state.sums()[Op::kMoment] * inverse * scale;
    const T variance = state.sums()[Op::kSecondMoment] * inverse * scale * scale - mean * mean;
    const T entropy = log_total - mean;
    const T shift =
        entropy * constants.result_sign - ops::times_or_zero(constants.z_loss, logsumexp * (logsumexp - 2 * entropy));

    T sum = 0;
    bool is_counted = targets.count == 0;
    for (std::int64_t k = 0; k < targets.count; ++k) {
      if (targets.at<std::int64_t>(token, k) == rows.settings.ignore_index) continue;
      sum += ops::times_or_zero(upstream.at<T>(token, k), shift - values.at<T>(token, k));
      is_counted = true;
    }
    if (is_counted) sum += ops::times_or_zero(inputs.second_upstream, variance);
    gradient[token] = ops::times_or_zero(sum, inputs.scaling.slope());
  }

  TokenRows rows;  // without targets
  ops::Constants<T> constants;
  TokenStates<T> states;
  TokenValues targets;
  TokenValues values;
  TokenValues upstream;
  T* gradient;
};

namespace gpu {
// Returns their number, for which it waits, if it packs them.
std::int64_t list_tokens(const TokenListing& listing, Device device, const Context& context);
void copy_rows(const RowCopy& copy, Device device, const Context& context);
template <class T>
void take_temperature_gradient(const TemperatureGradient<T>& step, Device device, const Context& context);
}  // namespace gpu

}  // namespace sumexp
