// token_logprobs and its head with several targets a row.
#include <algorithm>

#include "support/shards.hpp"

namespace sumexp::test {
namespace {

using SeveralTargetsProperty = PropertyTest;
SUMEXP_TEST_ON(every_batch(), SeveralTargetsProperty);

// Random targets, with duplicates, ignored ones and the row's best class among them.
struct RandomTargets {
  RandomTargets(Scenario& scenario, const RandomRows& rows)
      : ignore_index(scenario.note("ignore_index", scenario.one_of({-100, -100, 0}))),
        count(scenario.one_of<std::int64_t>({0, 1, 2, 3, 5, rows.count() < 200 ? 70 : 4})),
        shape(rows.shape) {
    shape[rows.axis] = count;
    Dims row_shape = shape;
    row_shape[rows.axis] = 1;
    starts = offsets_of(row_shape, View::c_strides(shape));
    stride = View::c_strides(shape)[rows.axis];
    const double ignoring = scenario.one_of({0.0, 0.5});
    Values values(shape.product());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      std::int64_t best = 0;
      for (std::int64_t j = 0; j < rows.width(); ++j) {
        if (rows.values[rows.index(row, j)] > rows.values[rows.index(row, best)]) best = j;
      }
      for (std::int64_t k = 0; k < count; ++k) {
        const std::int64_t target = scenario.chance(0.25) ? best : scenario.integer(0, rows.width() - 1);
        values[index(row, k)] = static_cast<double>(scenario.chance(ignoring) ? ignore_index : target);
      }
    }
    array = &scenario.input("target", scenario.one_of({DType::int32, DType::int64}), shape);
    array->assign(values);
    classes = array->assigned();
  }

  [[nodiscard]] std::int64_t index(std::int64_t row, std::int64_t k) const { return starts[row] + k * stride; }

  std::int64_t ignore_index;
  std::int64_t count;
  Dims shape;
  std::vector<std::int64_t> starts;
  std::int64_t stride;
  Array* array;
  Values classes;
};

TEST_P(SeveralTargetsProperty, MatchesTheReference) {
  for_each_scenario([](Scenario& scenario) {
    RandomRows rows(scenario, {});
    const RandomTargets targets(scenario, rows);
    LogprobOptions options{rows.axis, rows.options.temperature, rows.options.softcap, targets.ignore_index,
                           scenario.note("return_entropy", scenario.chance(0.6))};
    RandomShards shards(scenario, rows);
    shards.exchange_logprobs(*targets.array, options);

    const DType accumulator = rows.rule.accumulator;
    const View logits = shards.slice_of(*rows.x);
    const auto upstream = [&] { return scenario.chance(0.2) ? 0 : scenario.normal(); };
    const Array& logp_grad =
        scenario.input("grad", accumulator, scenario.chance(0.2) ? Dims() : targets.shape, upstream);
    const Array& entropy_grad = scenario.input("entropy_grad", accumulator, rows.row_shape(), upstream);
    const bool through_entropy = scenario.note("through entropy", options.return_entropy && scenario.chance(0.8));
    const std::optional<View> out = scenario.destination(rows.x->dtype(), rows.shape, *rows.x);
    const Destination destination{out ? std::optional(shards.slice_of(*out)) : out};
    scenario.run([&](const Context& context) {
      const TokenLogprobs result = token_logprobs(logits, *targets.array, options, context);
      return std::vector{
          result.logp, result.entropy.value_or(result.logp),
          token_logprobs_backward(logp_grad, through_entropy ? std::optional<View>(entropy_grad) : std::nullopt, logits,
                                  *targets.array, options, destination, context)};
    });

    const Values first = logp_grad.assigned(targets.shape);
    const Values second = through_entropy ? entropy_grad.assigned() : Values(rows.count());
    std::vector<Bounded> logp(targets.shape.product());
    std::vector<Bounded> entropy(rows.count());
    std::vector<Bounded> gradient(rows.shape.product());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      const std::vector<Score> scores = rows.scores(row);
      const Distribution softmax(scores, rows.rule);
      std::vector<Bounded> own(rows.width());
      std::vector<Bounded> kept;
      for (std::int64_t k = 0; k < targets.count; ++k) {
        const std::int64_t i = targets.index(row, k);
        const auto target = static_cast<std::int64_t>(targets.classes[i]);
        if (target == targets.ignore_index) continue;
        logp[i] = softmax.log_p[target];
        own[target] = own[target] + kept.emplace_back(first[i]);
      }
      if (kept.empty() && targets.count > 0) continue;
      std::vector<Bounded> terms(rows.width());
      for (std::int64_t j = 0; j < rows.width(); ++j) terms[j] = softmax.p[j] * softmax.log_p[j];
      entropy[row] = -sum_of(terms);
      if (softmax.is_empty()) continue;
      const Bounded total = kept.empty() ? Bounded() : sum_of(kept);
      for (std::int64_t j = 0; j < rows.width(); ++j) {
        const Bounded of_entropy = -softmax.p[j] * (softmax.log_p[j] + entropy[row]);
        gradient[rows.index(row, j)] = (own[j] - total * softmax.p[j] + second[row] * of_entropy) * scores[j].slope;
      }
    }
    scenario.expect(0, targets.shape, accumulator, accumulator, logp);
    if (options.return_entropy) scenario.expect(1, rows.row_shape(), accumulator, accumulator, entropy);
    scenario.expect(2, logits.shape(), logits.dtype(), accumulator, shards.slice_of(gradient));
  });
}

using SeveralTargets = BackendTest;
SUMEXP_TEST_ON(every_device(), SeveralTargets);

TEST_P(SeveralTargets, KeepsTheGradientOfADominantClass) {
  const Array logits = array({1, 2}, {40, 0}, DType::bfloat16);
  const Array target = array({1, 2}, {0, 0}, DType::int64);
  const Tensor gradient = token_logprobs_backward(array({1, 2}, {0.25, 0.75}), {}, logits, target, {}, {}, context());
  EXPECT_TRUE(holds(gradient, {4.248e-18, -4.248e-18}, 4e-3));
}

TEST_P(SeveralTargets, IgnoredRowsMayHoldAnything) {
  const Array logits = array({2, 2}, {kNan, kInf, 0, 0});
  const Array target = array({2, 2}, {-100, -100, -100, 1}, DType::int64);
  const LogprobOptions options{.return_entropy = true};
  const TokenLogprobs result = token_logprobs(logits, target, options, context());
  EXPECT_TRUE(holds(result.logp, {0, 0, 0, -std::log(2)}));
  EXPECT_TRUE(holds(*result.entropy, {0, std::log(2)}));
  const Array grad = array({2, 2}, {kNan, 1, kNan, 1});
  EXPECT_TRUE(holds(token_logprobs_backward(grad, {}, logits, target, options, {}, context()), {0, 0, -0.5, 0.5}));
}

TEST_P(SeveralTargets, ARowWithNothingToSumHasNoGradient) {
  const Array logits = array({2, 2}, {-kInf, -kInf, -kInf, 0});
  const Array target = array({2, 2}, {0, 1, 0, 1}, DType::int64);
  const Array mask = array({2}, {1, 1}, DType::boolean);
  const LogprobOptions options{.mask = mask};
  EXPECT_TRUE(holds(token_logprobs(logits, target, options, context()).logp, {-kInf, -kInf, -kInf, 0}));
  const Tensor gradient = token_logprobs_backward(array({}, {1}), {}, logits, target, options, {}, context());
  EXPECT_TRUE(holds(gradient, {0, 0, 1, -1}));
}

TEST_P(SeveralTargets, TakesEmptyArrays) {
  for (const auto& [rows, width] : {std::pair(0, 3), std::pair(2, 0)}) {
    const Array logits = array({rows, width}, {});
    const Array target = array({rows, 2}, Values(rows * 2, -100), DType::int64);
    EXPECT_TRUE(holds(token_logprobs(logits, target, {}, context()).logp, Values(rows * 2, 0)));
    EXPECT_EQ(token_logprobs_backward(array({}, {1}), {}, logits, target, {}, {}, context()).shape(), logits.shape());
  }
}

TEST_P(SeveralTargets, RefusesBadInput) {
  const Array logits = array({2, 3}, Values(6, 0));
  const auto forward = [&](const View& target) { return token_logprobs(logits, target, {}, context()).logp; };
  const Array target = array({2, 2}, {0, 1, 2, 0}, DType::int64);
  EXPECT_TRUE(fails([&] { forward(array({1, 2}, {0, 0}, DType::int64)); }, ErrorKind::value,
                    "token_logprobs: target has shape (1, 2), expected (2, 2)"));
  EXPECT_TRUE(fails([&] { forward(logits); }, ErrorKind::type, "token_logprobs: target must be integers"));
  EXPECT_TRUE(fails([&] { token_logprobs_backward(array({2}, {1, 1}), {}, logits, target); }, ErrorKind::value,
                    "token_logprobs_backward: grad has shape (2,), expected (2, 2)"));
  const Array outside = array({2, 2}, {0, 3, 1, -100}, DType::int64);
  if (device().is_cuda()) {
    EXPECT_TRUE(holds(forward(outside), {kNan, kNan, -std::log(3), 0}));
    const Tensor gradient = token_logprobs_backward(array({}, {3}), {}, logits, outside, {}, {}, context());
    EXPECT_TRUE(holds(gradient, {kNan, kNan, kNan, -1, 2, -1}));
  } else {
    EXPECT_TRUE(fails([&] { forward(outside); }, ErrorKind::index, "token_logprobs: target 3 is out of range for 3"));
  }
}

// The head against token_logprobs over all its logits, in one chunk and in many.
TEST_P(SeveralTargets, HeadAgreesWithItsLogits) {
  Scenario random(device(), 1);
  const auto normals = [&](const Dims& shape) {
    return array(shape, random.values(shape.product(), [&] { return random.normal(); }), DType::float64);
  };
  const Array hidden = normals({3, 7, 5});
  const Array weight = normals({40, 5});
  const Array entropy_grad = normals({3, 7});
  const Tensor logits = matmul(hidden, weight.transpose());
  const LogprobOptions options{.temperature = 0.7, .softcap = 5, .return_entropy = true};
  for (const std::int64_t count : {0, 1, 6}) {
    const auto draw = [&] { return random.chance(0.2) ? -100 : static_cast<double>(random.integer(0, 39)); };
    const Array target = array({3, 7, count}, random.values(21 * count, draw), DType::int64);
    const Array grad = normals(target.shape());
    const TokenLogprobs expected = token_logprobs(logits, target, options);
    const Tensor of_logits = token_logprobs_backward(grad, entropy_grad, logits, target, options);
    const Tensor of_weight = matmul(reshape(of_logits, {21, 40}).transpose(), *hidden.try_reshape({21, 5}));
    for (const std::int64_t workspace : {kDefaultWorkspaceBytes, std::int64_t{1500}}) {
      const LinearHead head{.hidden = hidden, .weight = weight, .workspace_bytes = workspace};
      const LinearLogprobs result = linear_token_logprobs(head, target, options, {true, true}, context());
      EXPECT_EQ(result.logp.shape(), target.shape());
      EXPECT_TRUE(holds(result.logp, values_of(expected.logp), 1e-9));
      EXPECT_TRUE(holds(*result.entropy, values_of(*expected.entropy), 1e-9));
      for (const HeadSaved& saved : {result.saved, HeadSaved{}}) {
        const HeadGradients gradients =
            linear_token_logprobs_backward(grad, entropy_grad, head, target, options, {true, true}, saved, context());
        EXPECT_TRUE(holds(*gradients.hidden, values_of(matmul(of_logits, weight)), 1e-9));
        EXPECT_TRUE(holds(*gradients.weight, values_of(of_weight), 1e-9));
      }
      EXPECT_TRUE(fails([&] { linear_cross_entropy(head, target); }, ErrorKind::value,
                        "linear_cross_entropy: target has shape"));
    }

    // One holder of a sharded head, given the other's states.
    LogprobOptions other = options;
    other.shard = Shard{0, 40};
    const Tensor others = token_logprobs_state(logits.slice(-1, {0, 15}), target, other);
    const auto gather = [&](const Tensor& own) {
      Tensor both = empty({2, own.shape()[0], own.shape()[1]}, own.dtype(), device());
      // The head leaves out the tokens whose targets are all ignored, unless it gives them all a place.
      const std::vector<std::int64_t> indices = to_vector<std::int64_t>(target);
      for (std::int64_t token = 0, row = 0; token < 21; ++token) {
        const auto first = indices.begin() + token * count;
        if (own.shape()[0] < 21 && std::count(first, first + count, -100) == count) continue;
        copy(reshape(others, {21, -1}).select(0, token), both.select(0, 0).select(0, row++));
      }
      copy(own, both.select(0, 1));
      return both;
    };
    const LinearHead head{.hidden = hidden, .weight = weight.slice(0, {15}), .shard = HeadShard{15, 40, 25, gather}};
    const LinearLogprobs result = linear_token_logprobs(head, target, options, {.weight = true});
    EXPECT_TRUE(holds(result.logp, values_of(expected.logp), 1e-9));
    const HeadGradients gradients =
        linear_token_logprobs_backward(grad, entropy_grad, head, target, options, {.weight = true}, result.saved);
    EXPECT_TRUE(holds(*gradients.weight, values_of(of_weight.slice(0, {15})), 1e-9));
  }
}

}  // namespace
}  // namespace sumexp::test
