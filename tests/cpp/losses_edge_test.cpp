// The documented edge cases of the losses, on every back end and plan.
#include "support/backends.hpp"
#include "support/reference.hpp"

namespace sumexp::test {
namespace {

class LossEdge : public BackendTest {
 protected:
  static Array classes(const Values& values) { return array({std::ssize(values)}, values, DType::int64); }
};
SUMEXP_TEST_ON(every_plan(), LossEdge);

const double kLog2 = std::log(2);

TEST_P(LossEdge, LargeLogitsLoseNothing) {
  const Array logits = array({1, 2}, {1e8, 1e8});
  const auto [loss, gradient, divisor] = cross_entropy_with_gradient({}, logits, classes({0}), {}, {}, context());
  EXPECT_TRUE(holds(loss, {kLog2}));
  EXPECT_TRUE(holds(gradient, {-0.5, 0.5}));
  EXPECT_TRUE(holds(cross_entropy_backward(array({}, {1}), logits, classes({0}), {}, {}, context()), {-0.5, 0.5}));
}

TEST_P(LossEdge, SmallLossesKeepTheirAccuracy) {
  const Array logits = array({1, 2}, {20, 0});
  EXPECT_TRUE(holds(cross_entropy(logits, classes({0}), {}, context()), {2.06115362e-9}));
  EXPECT_TRUE(holds(kl_divergence(logits, array({1, 2}, {18, 0}), {}, context()), {9.04651873e-9}, 1e-5));
}

TEST_P(LossEdge, AZeroProbabilityAtMinusInfinityAddsNothing) {
  const Array logits = array({1, 3}, {0, -kInf, 0});
  const Array one = array({1}, {1});
  const LogprobOptions with_entropy{.return_entropy = true};
  EXPECT_TRUE(holds(token_logprobs(logits, classes({0}), with_entropy, context()).entropy.value(), {kLog2}));
  EXPECT_TRUE(
      holds(token_logprobs_backward(one, one, logits, classes({0}), with_entropy, {}, context()), {0.5, 0, -0.5}));
  EXPECT_TRUE(holds(cross_entropy(logits, array({1, 3}, {0.5, 0, 0.5}), {}, context()), {kLog2}));
  EXPECT_TRUE(holds(kl_divergence(logits, logits, {}, context()), {0}));
  EXPECT_TRUE(holds(kl_divergence(logits, array({1, 3}, {0, 0, 0}), {}, context()), {std::log(1.5)}));
}

TEST_P(LossEdge, MassAtMinusInfinityIsAnInfiniteLoss) {
  const Array logits = array({1, 3}, {0, -kInf, 0});
  EXPECT_TRUE(holds(cross_entropy(logits, classes({0}), {.label_smoothing = 0.1}, context()), {kInf}));
  EXPECT_TRUE(holds(cross_entropy(logits, classes({1}), {}, context()), {kInf}));
  EXPECT_TRUE(holds(kl_divergence(array({1, 3}, {0, -200, 0}), logits, {}, context()), {kInf}));
}

TEST_P(LossEdge, AnIgnoredRowMayHoldNan) {
  const Array logits = array({2, 2}, {kNan, kInf, 0, 0});
  const Array target = classes({-100, 1});
  const auto [loss, gradient, divisor] = cross_entropy_with_gradient({}, logits, target, {}, {}, context());
  EXPECT_TRUE(holds(loss, {kLog2}));
  EXPECT_TRUE(holds(gradient, {0, 0, 0.5, -0.5}));
  const TokenLogprobs result = token_logprobs(logits, target, {.return_entropy = true}, context());
  EXPECT_TRUE(holds(result.logp, {0, -kLog2}));
  EXPECT_TRUE(holds(result.entropy.value(), {0, kLog2}));
}

TEST_P(LossEdge, EveryTargetIgnored) {
  const Array logits = array({2, 2}, {1, 2, 3, 4});
  const Array zero = array({}, {0});
  const std::vector<std::pair<LossOptions, double>> cases{{{}, kNan},
                                                          {{.reduction = Reduction::sum}, 0},
                                                          {{.normalizer = 5.0}, 0},
                                                          {{.normalizer = 0.0}, 0},
                                                          {{.normalizer = zero}, 0}};
  for (const auto& [options, expected] : cases) {
    const auto [loss, gradient, divisor] =
        cross_entropy_with_gradient({}, logits, classes({-100, -100}), options, {}, context());
    EXPECT_TRUE(holds(loss, {expected}));
    EXPECT_TRUE(holds(gradient, {0, 0, 0, 0}));
  }
}

TEST_P(LossEdge, AnEmptyBatch) {
  EXPECT_TRUE(holds(cross_entropy(array({0, 3}, {}), classes({}), {}, context()), {kNan}));
  EXPECT_TRUE(holds(cross_entropy(array({0, 3}, {}), classes({}), {.reduction = Reduction::sum}, context()), {0}));
}

TEST_P(LossEdge, AScaledFloat16GradientIsRoundedOnce) {
  // Unscaled, each 1 / 4096 / 20000 would round to zero.
  const Array logits = array({1, 4096}, Values(4096, 0), DType::float16);
  Values expected(4096, 65536.0 / 4096 / 20000);
  expected[0] -= 65536.0 / 20000;
  const Tensor gradient =
      cross_entropy_backward(array({}, {65536}), logits, classes({0}), {.normalizer = 20000.0}, {}, context());
  EXPECT_TRUE(holds(gradient, expected, 0x1p-11));
}

TEST_P(LossEdge, AUnitUpstreamLeavesAStoredGradientAlone) {
  const Array logits = array({1, 2}, {0, 0});
  const Array stored = array({1, 2}, {7, 7});
  const Destination destination{.out = stored, .holds_unit_gradient = true};
  EXPECT_TRUE(holds(cross_entropy_backward(array({}, {1}), logits, classes({0}), {}, destination, context()), {7, 7}));
  EXPECT_TRUE(holds(cross_entropy_backward(array({}, {4}), logits, classes({0}), {}, destination, context()), {-2, 2}));
}

TEST_P(LossEdge, ResultsGoIntoTheCallersMemory) {
  const Array logits = array({2, 2}, Values(4, 0));
  const Array rows = array({2}, {7, 7});
  const Array places = array({2, 2}, Values(4, 7));
  logsumexp(logits, rows, {}, context());
  EXPECT_TRUE(holds(rows, {kLog2, kLog2}));
  token_logprobs(logits, classes({0, -100}), rows, {}, context());
  EXPECT_TRUE(holds(rows, {-kLog2, 0}));
  cross_entropy(logits, classes({-100, 1}), rows, {.reduction = Reduction::none}, context());
  EXPECT_TRUE(holds(rows, {0, kLog2}));
  kl_divergence(logits, places, rows, {}, context());
  EXPECT_TRUE(holds(rows, {0, 0}));
  logsumexp_backward(array({2}, {1, 2}), logits, places, {}, context());
  EXPECT_TRUE(holds(places, {0.5, 0.5, 1, 1}));
  kl_divergence_backward(array({}, {1}), logits, places, Side::q, places, {}, context());
  EXPECT_TRUE(holds(places, {0, 0, 0, 0}));
  EXPECT_TRUE(fails([&] { logsumexp(logits, places, {}, context()); }, ErrorKind::value, "logsumexp: out has shape"));
}

// The CPU raises. A GPU can neither wait for the host nor lose its context, so it spoils the row.
TEST_P(LossEdge, BadValuesInsideArrays) {
  const Array logits = array({3, 2}, Values(6, 0));
  const Array temperatures = array({3}, {0, 1, kNan});
  const auto bad_targets = [&] {
    return cross_entropy(logits, classes({2, 0, -1}), {.reduction = Reduction::none}, context());
  };
  const auto bad_temperatures = [&] { return softmax(logits, {.temperature = temperatures}, context()); };
  if (device().is_cuda()) {
    EXPECT_TRUE(holds(bad_targets(), {kNan, kLog2, kNan}));
    EXPECT_TRUE(holds(bad_temperatures(), {kNan, kNan, 0.5, 0.5, kNan, kNan}));
  } else {
    EXPECT_TRUE(fails(bad_targets, ErrorKind::index, "cross_entropy: target 2 is out of range for 2 classes"));
    EXPECT_TRUE(fails(bad_temperatures, ErrorKind::value, "softmax: temperature must be finite and positive, not 0"));
  }
}

}  // namespace
}  // namespace sumexp::test
