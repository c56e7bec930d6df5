#include "support/reference.hpp"

#include <algorithm>

namespace sumexp::test {
namespace {

struct Format {
  Real epsilon;
  Real smallest_normal;
};

Format format_of(DType dtype) {
  if (dtype == DType::float16) return {0x1p-10, 0x1p-14};
  if (dtype == DType::bfloat16) return {0x1p-7, 0x1p-126};
  return dtype == DType::float32 ? Format{0x1p-23, 0x1p-126} : Format{0x1p-52, 0x1p-1022};
}

Real ulp_of(Real value, DType dtype) {
  const Format format = format_of(dtype);
  return format.epsilon *
         std::ldexp(1.0, std::ilogb(static_cast<double>(std::max(std::abs(value), format.smallest_normal))));
}

// What a probability may lose by underflow.
Real underflow_of(DType accumulator) { return accumulator == DType::float32 ? 0x1p-126 : 0x1p-1074; }

}  // namespace

Bounded sum_of(std::vector<Bounded> terms) {
  for (std::size_t step = 1; step < terms.size(); step *= 2) {
    for (std::size_t i = 0; i + step < terms.size(); i += 2 * step) terms[i] = terms[i] + terms[i + step];
  }
  return terms.empty() ? Bounded() : terms[0];
}

Real tolerance(const Bounded& expected, DType result, DType accumulator) {
  const Real ulp = ulp_of(expected.value, result);
  if (expected.ulps > 0) return (size_of(result) == 2 ? 1 : expected.ulps) * ulp + expected.inherited;
  if (expected.terms == 0) return 0;
  return ulp + 16 * format_of(accumulator).epsilon * expected.terms + expected.inherited;
}

Score ScoreRule::score(double x, double temperature, double bias, bool hidden) const {
  if (hidden || bias == -kInf) return {-kInf, 0, 0, true};
  const bool is_capped = softcap != 0 && !std::isinf(x);
  const Real squashed = is_capped ? std::tanh(Real{x} / softcap) : 0;
  const Real scaled = sign * (is_capped ? softcap * squashed : x) / temperature;
  const Real roundings =
      (is_capped ? 4 : 0) * std::abs(scaled) + (has_bias ? std::abs(scaled) + std::abs(scaled + bias) : 0);
  return {scaled + bias, std::isfinite(scaled) ? roundings * format_of(accumulator).epsilon : 0,
          (Bounded(1) - squashed * squashed) * (sign / Real{temperature}), false};
}

Distribution::Distribution(const std::vector<Score>& scores, const ScoreRule& rule)
    : p(scores.size()), log_p(scores.size(), -kInf), logsumexp(-kInf) {
  const auto has = [&](auto condition) { return std::any_of(scores.begin(), scores.end(), condition); };
  const bool has_nan = has([](const Score& score) { return std::isnan(score.value); });
  const bool has_infinity = has([](const Score& score) { return score.value == kInf; });
  if (has_nan || has_infinity || !has([](const Score& score) { return score.value > -kInf; })) {
    if (has_nan || has_infinity) logsumexp = has_nan ? kNan : kInf;
    for (std::size_t j = 0; j < scores.size(); ++j) {
      if (!scores[j].hidden && (has_nan || has_infinity || !rule.empty_is_zero)) p[j] = log_p[j] = kNan;
    }
    return;
  }

  const Real epsilon = format_of(rule.accumulator).epsilon;
  const Real underflow = underflow_of(rule.accumulator);
  const auto peak = std::max_element(scores.begin(), scores.end(), [](auto& a, auto& b) { return a.value < b.value; });
  const auto rounding_of = [&](const Score& score) {
    return score.rounding + peak->rounding + (rule.temperature_is_array ? epsilon * (peak->value - score.value) : 0);
  };
  // Each weight carries its gap as `terms`, so that their sum gives the mean gap too.
  std::vector<Bounded> weights(scores.size());
  for (std::size_t j = 0; j < scores.size(); ++j) {
    if (scores[j].value == -kInf || &scores[j] == &*peak) continue;
    const Real gap = peak->value - scores[j].value;
    const Real weight = std::exp(-gap);
    weights[j] = {weight, weight * gap, weight * std::expm1(static_cast<double>(rounding_of(scores[j]))) + underflow};
  }
  const Bounded rest = sum_of(weights);
  weights[peak - scores.begin()] = 1;
  const Real total = 1 + rest.value;
  const Real log_total = std::log1p(rest.value);
  const Real total_error = rest.inherited / total;
  // Near zero, the peak's logarithm is the sum of the other weights, and as accurate as those are.
  const Real gap_of_rest = rest.value > 0 ? rest.terms / rest.value : 0;
  const Real log_error = total_error + 2 * epsilon * rest.terms / total;
  logsumexp = {peak->value + log_total, std::abs(peak->value) + log_total, log_error + peak->rounding};

  for (std::size_t j = 0; j < scores.size(); ++j) {
    if (scores[j].value == -kInf) continue;
    const Real gap = peak->value - scores[j].value;
    const Real rounding = &scores[j] == &*peak ? 0 : rounding_of(scores[j]);
    const Real probability = std::max(weights[j].value / total, std::numeric_limits<Real>::min());
    const Real lost = probability < 2 * underflow / epsilon ? underflow : 0;
    p[j] = {probability, probability * (1 + gap / 8), probability * (rounding + total_error) + lost};
    p[j].ulps = 16 + 4 * gap;
    const Real size = gap + log_total;
    log_p[j] = {-size, size + rest.terms / total / 8, rounding + total_error};
    log_p[j].ulps = 16 + 4 * (gap == 0 ? gap_of_rest : gap);
  }
}

}  // namespace sumexp::test
