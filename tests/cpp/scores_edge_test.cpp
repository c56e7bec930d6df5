// The edge cases of windows, sinks and the losses' masks, on every back end and plan.
#include "rows/cpu/rows.hpp"
#include "rows/cuda/rows.hpp"
#include "support/backends.hpp"
#include "support/reference.hpp"

namespace sumexp::test {
namespace {

class ScoresEdge : public BackendTest {
 protected:
  static Array classes(const Values& values) { return array({std::ssize(values)}, values, DType::int64); }
  static Array mask(const Dims& shape, const Values& values) { return array(shape, values, DType::boolean); }

  // Runs an operation over dense rows, and returns its kResult.
  Array result_of(RowOp op, std::initializer_list<std::pair<Slot, const View*>> inputs, double sink) {
    const Dims shape = inputs.begin()->second->shape();
    const Array out = array(shape, Values(shape.product()));
    Array result = array({shape[0]}, Values(shape[0], kNan));
    RowProblem problem;
    problem.op = op;
    problem.rows = {shape[0]};
    problem.width = problem.settings.length = shape[1];
    problem.settings.temperature = 2;
    problem.settings.sink = sink;
    for (const auto& [slot, view] : inputs) problem.operands[slot] = {{view->data(), view->dtype()}, 1, {shape[1]}};
    problem.operands[kOut] = {{out.data(), out.dtype()}, 1, {shape[1]}};
    problem.operands[kResult] = {{result.data(), result.dtype()}, 0, {1}};
    if (!device().is_cuda()) host::run_rows(problem, context());
#if SUMEXP_HAS_CUDA
    if (device().is_cuda()) gpu::run_rows(problem, device(), context());
#endif
    synchronize(device());
    return result;
  }
};
SUMEXP_TEST_ON(every_plan(), ScoresEdge);

const double kLog2 = std::log(2);

TEST_P(ScoresEdge, AWindowIgnoresWhatItHides) {
  const Array x = array({3, 4}, {0, 0, kNan, kInf, kNan, 5, 5, kNan, kInf, kNan, -1, -1});
  const SoftmaxOptions options{.window = Window{1, 0}};
  EXPECT_TRUE(holds(softmax(x, options, context()), {0.5, 0.5, 0, 0, 0, 0.5, 0.5, 0, 0, 0, 0.5, 0.5}));
  EXPECT_TRUE(holds(logsumexp(x, options, context()), {kLog2, 5 + kLog2, kLog2 - 1}));
}

TEST_P(ScoresEdge, AWindowMayLieOffTheDiagonalOrBeEmpty) {
  const Array x = array({2, 2}, {1, 2, 3, 4});
  EXPECT_TRUE(holds(softmax(x, {.window = Window{-1, {}}}, context()), {0, 1, 0, 0}));
  EXPECT_TRUE(holds(softmax(x, {.window = Window{{}, -1}}, context()), {0, 0, 1, 0}));
  EXPECT_TRUE(holds(log_softmax(x, {.window = Window{-1, 0}}, context()), Values(4, -kInf)));
  EXPECT_TRUE(holds(softmax(x, {.lengths = 1, .window = Window{0, 0}}, context()), {1, 0, 0, 0}));
}

TEST_P(ScoresEdge, TopKPutsPlacesBeforeAWindowAfterAVisibleMinusInfinity) {
  for (const std::int64_t width : {6, 300, 20'000}) {
    Values x(width, kNan);
    x[width - 3] = -kInf;
    x[width - 2] = 7;
    const auto last = static_cast<double>(width - 1);
    const Array all = mask({1}, {1});
    for (const std::optional<View>& keep : {std::optional<View>(), std::optional<View>(all)}) {
      const TopK top = topk_softmax(array({1, width}, x), {.k = 4}, {.mask = keep, .window = Window{2, -1}}, context());
      EXPECT_TRUE(holds(top.indices, {last - 1, last - 2, 0, 1}, 0));
      EXPECT_TRUE(holds(top.values, {1, 0, 0, 0}));
    }
  }
}

TEST_P(ScoresEdge, ASinkIsNeitherCappedNorDividedNorNegated) {
  const Array x = array({1}, {0});
  const SoftmaxOptions options{.temperature = 4.0, .softcap = 0.5, .sink = std::log(3)};
  EXPECT_TRUE(holds(softmax(x, options, context()), {0.25}));
  EXPECT_TRUE(holds(softmin(x, options, context()), {0.25}));
  EXPECT_TRUE(holds(topk_softmax(x, {}, options, context()).values, {0.25}));
  EXPECT_TRUE(holds(topk_softmax(x, {.renormalize = true}, options, context()).values, {1}));
}

TEST_P(ScoresEdge, SinksThatAreNotFiniteOrFarAway) {
  const Array x = array({5, 2}, Values(10, 0));
  const Array sinks = array({5}, {-kInf, kInf, kNan, 1000, -1000});
  const SoftmaxOptions options{.sink = sinks};
  EXPECT_TRUE(holds(softmax(x, options, context()), {0.5, 0.5, 0, 0, kNan, kNan, 0, 0, 0.5, 0.5}));
  EXPECT_TRUE(holds(log_softmax(x, options, context()),
                    {-kLog2, -kLog2, -kInf, -kInf, kNan, kNan, -1000, -1000, -kLog2, -kLog2}));
  EXPECT_TRUE(holds(logsumexp(x, options, context()), {kLog2, kInf, kNan, 1000, kLog2}));
  EXPECT_TRUE(holds(log_softmax(array({1}, {20}), {.sink = 0.0}, context()), {-2.06115362e-9}));
  EXPECT_TRUE(holds(logsumexp(array({2}, {kInf, 0}), {.sink = kInf}, context()), {kInf}));
}

TEST_P(ScoresEdge, ASinkAloneTakesEverything) {
  const Array x = array({2}, {-kInf, -kInf});
  for (const double temperature : {1e-3, 1.0, 1e38}) {
    EXPECT_TRUE(holds(softmax(x, {.temperature = temperature, .sink = -70.0}, context()), {0, 0}));
    EXPECT_TRUE(holds(logsumexp(x, {.temperature = temperature, .lengths = 0, .sink = -70.0}, context()), {-70}, 0));
  }
  EXPECT_TRUE(holds(softmax(x, {.sink = -kInf}, context()), {kNan, kNan}));
  EXPECT_TRUE(holds(logsumexp(array({2, 0}, {}), {.sink = 3.0}, context()), {3, 3}, 0));
}

TEST_P(ScoresEdge, RowResultsServeTheGradientOfASink) {
  for (const std::int64_t width : {4, 1024, 65'536}) {
    const auto count = static_cast<double>(width);
    const Array ones = array({3, width}, Values(3 * width, 1));
    const Array y = array({3, width}, Values(3 * width, 0.25 / count));
    for (const RowOp op : {RowOp::softmax, RowOp::log_softmax}) {
      EXPECT_TRUE(holds(result_of(op, {{kScores, &ones}}, 0.5 + std::log(3 * count)), Values(3, 0.75)));
      EXPECT_TRUE(holds(result_of(op, {{kScores, &ones}}, -kInf), Values(3, 0)));
    }
    EXPECT_TRUE(holds(result_of(RowOp::softmax_backward, {{kFirst, &y}, {kSecond, &ones}}, 1), Values(3, 0.25)));
    EXPECT_TRUE(holds(result_of(RowOp::log_softmax_backward, {{kFirst, &y}, {kSecond, &ones}}, 1), Values(3, count)));
  }
}

TEST_P(ScoresEdge, AHiddenTargetHasInfiniteLossAndAFiniteGradient) {
  const Array logits = array({1, 3}, {0, 0, kNan});
  const Array keep = mask({3}, {1, 1, 0});
  for (const double smoothing : {0.0, 0.5}) {
    const LossOptions options{.label_smoothing = smoothing, .mask = keep};
    const auto [loss, gradient, divisor] =
        cross_entropy_with_gradient({}, logits, classes({2}), options, {}, context());
    EXPECT_TRUE(holds(loss, {kInf}));
    EXPECT_TRUE(holds(gradient, {0.5 - smoothing / 2, 0.5 - smoothing / 2, 0}));
    EXPECT_TRUE(holds(cross_entropy(logits, classes({1}), options, context()), {kLog2}));
  }
}

TEST_P(ScoresEdge, AHiddenRowHasNoEntropyDivergenceOrGradient) {
  const Array logits = array({1, 2}, {kNan, 1});
  const Array none = mask({2}, {0, 0});
  const Array one = array({1}, {1});
  const LogprobOptions options{.return_entropy = true, .mask = none};
  const TokenLogprobs result = token_logprobs(logits, classes({1}), options, context());
  EXPECT_TRUE(holds(result.logp, {-kInf}));
  EXPECT_TRUE(holds(result.entropy.value_or(result.logp), {0}));
  EXPECT_TRUE(holds(token_logprobs_backward(one, one, logits, classes({1}), options, {}, context()), {0, 0}));
  EXPECT_TRUE(holds(kl_divergence(logits, logits, {.mask = none}, context()), {0}));
  EXPECT_TRUE(holds(kl_divergence_backward(one, logits, logits, Side::q, {.mask = none}, context()), {0, 0}));
}

}  // namespace
}  // namespace sumexp::test
