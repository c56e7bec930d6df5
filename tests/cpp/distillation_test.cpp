// The distillation loss against the reference, over random problems and plans, and its edge cases on every plan.
#include "ops/distillation/definition.hpp"
#include "support/random_rows.hpp"

namespace sumexp::test {
namespace {

using DistillationProperty = PropertyTest;
SUMEXP_TEST_ON(every_batch(), DistillationProperty);

// log(x / m) at one place, for m = share * x + (1 - share) * other. It lies between 0 and log(x / other).
Bounded log_over_mixture(const Bounded& log_x, const Bounded& log_other, Real share) {
  if (log_other.value == -kInf) return -std::log(share);
  const Bounded ratio = log_x - log_other;
  if (share == 0) return ratio;
  const Real value = ratio.value > 0 ? -std::log1p((1 - share) * std::expm1(-ratio.value))
                                     : ratio.value - std::log1p(share * std::expm1(ratio.value));
  return {value, ratio.terms, ratio.inherited};
}

// KL(x || m) for such a mixture, and each place's logarithm in it.
std::pair<Bounded, std::vector<Bounded>> divergence_of(const Distribution& x, const Distribution& other, Real share) {
  std::vector<Bounded> logs(x.p.size());
  std::vector<Bounded> terms(x.p.size());
  for (std::size_t j = 0; j < logs.size(); ++j) {
    if (x.log_p[j].value == -kInf) continue;
    logs[j] = log_over_mixture(x.log_p[j], other.log_p[j], share);
    terms[j] = x.p[j] * logs[j];
  }
  return {sum_of(terms), logs};
}

struct Expected {
  Bounded loss;
  std::vector<Bounded> gradient;  // in the student's scores
};

Expected reference(const Distribution& p, const Distribution& q, Real beta) {
  const auto [of_p, p_logs] = divergence_of(p, q, beta);
  const auto [of_q, q_logs] = divergence_of(q, p, 1 - beta);
  const Real share = beta == 1 ? 1 : 1 - beta;
  Expected expected{beta == 0 ? of_p : beta == 1 ? of_q : of_p * beta + of_q * share, {}};
  for (std::size_t j = 0; j < q.p.size(); ++j) {
    expected.gradient.push_back(beta == 0 ? q.p[j] - p.p[j] : q.p[j] * (q_logs[j] - of_q) * share);
  }
  return expected;
}

// Acts out the holders of two slices. Each call of distillation_state learns the other's states for one more exchange.
Tensor state_over_two_slices(const View& logits, const View& teacher, std::int64_t cut,
                             const DistillationOptions& options, const Context& context) {
  const int rounds = options.beta == 0 || options.beta == 1 ? 1 : 2;
  std::vector<std::array<Values, 2>> known(rounds);
  std::optional<Tensor> state;
  for (int turn = 0; turn <= 2 * rounds; ++turn) {
    const int holder = turn % 2;
    const auto slice = [&](const View& whole) {
      Dims shape = whole.shape();
      shape[options.axis] = holder == 0 ? cut : shape[options.axis] - cut;
      return whole.restrided(shape, whole.strides(), holder * cut * whole.strides()[options.axis]);
    };
    std::deque<Array> stacks;
    const auto gather = [&](const Tensor& own) {
      std::array<Values, 2>& both = known.at(stacks.size());
      both.at(holder) = values_of(own);
      Values stacked = both[0];
      stacked.insert(stacked.end(), both[1].begin(), both[1].end());
      stacked.resize(2 * own.size());
      Dims shape = own.shape();
      shape.insert(0, 2);
      return Tensor(stacks.emplace_back(own.device(), own.dtype(), shape, stacked), nullptr);
    };
    state = distillation_state(slice(logits), slice(teacher), options, gather, context);
    if (context.explanation == nullptr) values_of(*state);  // waits, so that the stacks may go
  }
  return state.value();
}

TEST_P(DistillationProperty, LossAndGradient) {
  for_each_scenario([](Scenario& scenario) {
    RandomRows rows(scenario, {.mask = false});
    DistillationOptions options{.axis = rows.axis,
                                .beta = scenario.note("beta", scenario.one_of({0.0, 0.0, 1.0, 1.0, 0.5, 0.1, 0.97})),
                                .temperature = rows.options.temperature,
                                .softcap = rows.options.softcap};
    Array& teacher = scenario.input("teacher", scenario.chance(0.8) ? rows.x->dtype() : scenario.floating_dtype(),
                                    rows.shape, false);
    rows.widen_for(teacher.dtype());
    ScoreRule teacher_rule = rows.rule;
    teacher_rule.softcap = scenario.note("teacher_softcap", scenario.chance(0.15) ? scenario.uniform(2, 50) : 0);
    if (teacher_rule.softcap != 0) options.teacher_softcap = teacher_rule.softcap;

    Values kept(rows.count(), 1);
    if (scenario.chance(0.5)) {
      const DType dtype = scenario.one_of({DType::boolean, DType::boolean, DType::int64});
      const Array& keep = scenario.input("keep", dtype, rows.row_shape(), [&] { return scenario.chance(0.6) ? 1 : 0; });
      options.keep = keep;
      kept = keep.assigned();
    }
    Values taught = rows.random_logits();
    const bool is_close = scenario.note("close", scenario.chance(0.4));
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      for (std::int64_t j = 0; j < rows.width(); ++j) {
        const std::int64_t i = rows.index(row, j);
        if (is_close || (rows.values[i] == -kInf && options.beta == 0))
          taught[i] = rows.values[i] + scenario.normal() / 16;
        if (kept[row] == 0 && scenario.chance(0.5)) taught[i] = kNan;
      }
    }
    teacher.assign(taught);
    taught = teacher.assigned();

    options.reduction = static_cast<Reduction>(scenario.note("reduction", scenario.integer(0, 2)));
    const bool is_reduced = options.reduction != Reduction::none;
    const DType accumulator = rows.rule.accumulator;
    const Dims loss_shape = is_reduced ? Dims() : rows.row_shape();
    const Array& grad = scenario.input("grad", accumulator, loss_shape, [&] { return scenario.normal(); });
    const std::int64_t cut = scenario.note("cut", scenario.chance(0.25) ? scenario.integer(0, rows.width()) : -1);
    const bool together = scenario.note("together", scenario.chance(0.5));
    const std::optional<View> out = scenario.destination(rows.x->dtype(), rows.shape, *rows.x);
    scenario.run([&](const Context& context) {
      DistillationOptions given = options;
      std::optional<Tensor> state;
      if (cut >= 0) given.state = state = state_over_two_slices(*rows.x, teacher, cut, options, context);
      if (together) {
        const LossAndGradient both = distillation_loss_with_gradient(grad, *rows.x, teacher, given, out, context);
        return std::vector{both.loss, both.gradient};
      }
      return std::vector{distillation_loss(*rows.x, teacher, given, context),
                         distillation_loss_backward(grad, *rows.x, teacher, given, out, context)};
    });

    const Real count = std::ssize(kept) - std::count(kept.begin(), kept.end(), 0);
    const Real factor = options.reduction == Reduction::mean ? 1 / count : 1;
    const Values upstream = grad.assigned(rows.row_shape());
    std::vector<Bounded> losses(rows.count());
    std::vector<Bounded> gradient(rows.shape.product());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      if (kept[row] == 0) continue;
      const std::vector<Score> scores = rows.scores(row);
      const Expected expected =
          reference({rows.scores(row, taught, teacher_rule), teacher_rule}, {scores, rows.rule}, options.beta);
      losses[row] = expected.loss * factor;
      for (std::int64_t j = 0; j < rows.width(); ++j)
        gradient[rows.index(row, j)] = expected.gradient[j] * scores[j].slope * (upstream[row] * factor);
    }
    if (is_reduced) losses = {std::isinf(factor) ? Bounded(kNan) : sum_of(losses)};
    scenario.expect(0, loss_shape, accumulator, accumulator, losses);
    scenario.expect(1, rows.shape, rows.x->dtype(), accumulator, gradient);
  });
}

using DistillationEdge = BackendTest;
SUMEXP_TEST_ON(every_plan(), DistillationEdge);

constexpr std::array kBetas = {0.0, 0.25, 1.0};

// The reference for one row of logits without options.
Expected reference(const Array& logits, const Array& teacher, double beta) {
  const auto softmax_of = [](const Array& row) {
    std::vector<Score> scores;
    for (const double x : row.assigned()) scores.push_back(ScoreRule().score(x, 1, 0, false));
    return Distribution(scores, {});
  };
  return reference(softmax_of(teacher), softmax_of(logits), beta);
}

Real relative_error(const View& gradient, const std::vector<Bounded>& expected, double scale = 1) {
  const Values found = values_of(gradient);
  Real error = 0;
  Real size = 0;
  for (std::size_t j = 0; j < found.size(); ++j) {
    error += std::abs(found[j] / scale - expected[j].value);
    size += std::abs(expected[j].value);
  }
  return error / size;
}

Values waves(int width, double distance) {
  Values values(width);
  for (int j = 0; j < width; ++j) values[j] = 3 * std::sin(j * 1.7) + distance * std::cos(j * 0.31 * j);
  return values;
}

TEST_P(DistillationEdge, CloseDistributionsKeepTheirRelativeAccuracy) {
  constexpr double kScale = 1 << 20;  // keeps a float16 gradient in range
  for (const auto& [dtype, distance, bound] : {std::tuple{DType::float32, 1e-5, 4e-6},
                                               {DType::float32, 0.3, 4e-6},
                                               {DType::float16, 1e-3, 1e-3},
                                               {DType::bfloat16, 1e-3, 8e-3}}) {
    for (const int width : {19, 700, 30'001}) {
      const Array logits = array({1, width}, waves(width, 0), dtype);
      const Array teacher = array({1, width}, waves(width, width < 24 ? 8 * distance : distance), dtype);
      for (const double beta : kBetas) {
        SCOPED_TRACE(testing::Message() << dtype << ", width " << width << ", beta " << beta);
        const Expected expected = reference(logits, teacher, beta);
        const LossAndGradient found =
            distillation_loss_with_gradient(array({}, {kScale}), logits, teacher, {.beta = beta}, {}, context());
        EXPECT_TRUE(holds(found.loss, {static_cast<double>(expected.loss.value)}, size_of(dtype) == 2 ? 1e-4 : 2e-5));
        EXPECT_LT(relative_error(found.gradient, expected.gradient, kScale), bound);
      }
    }
  }
}

TEST_P(DistillationEdge, EqualLogitsGiveExactZeros) {
  const Array logits = array({1, 4}, {3, -kInf, 1e-3, -3e38});
  for (const double beta : kBetas) {
    const LossAndGradient found =
        distillation_loss_with_gradient({}, logits, logits, {.beta = beta, .temperature = 0.5}, {}, context());
    EXPECT_TRUE(holds(found.loss, {0}));
    EXPECT_TRUE(holds(found.gradient, {0, 0, 0, 0}));
  }
}

TEST_P(DistillationEdge, VanishingProbabilities) {
  const Array logits = array({1, 3}, {0, 0, -200});
  const LossAndGradient mixed =
      distillation_loss_with_gradient({}, logits, array({1, 3}, {0, 2, -200}), {.beta = 0.25}, {}, context());
  EXPECT_TRUE(holds(mixed.loss, {0.0637164}));
  EXPECT_LT(relative_error(mixed.gradient, reference(logits, array({1, 3}, {0, 2, -200}), 0.25).gradient), 2e-6);

  const Array left = array({1, 2}, {0, -kInf});
  const Array right = array({1, 2}, {-kInf, 0});
  EXPECT_TRUE(holds(distillation_loss(left, right, {.beta = 0.5}, context()), {std::log(2)}));
  const LossAndGradient apart = distillation_loss_with_gradient({}, left, right, {}, {}, context());
  EXPECT_TRUE(holds(apart.loss, {kInf}));
  EXPECT_TRUE(holds(apart.gradient, {1, -1}));
}

TEST_P(DistillationEdge, ABrokenRowHarmsNoOther) {
  const Array broken = array({4, 2}, {kNan, 0, kInf, 0, -kInf, -kInf, 0, 0});
  const Array sound = array({4, 2}, Values(8));
  for (const double beta : kBetas) {
    for (const auto& [logits, teacher] : {std::pair{&broken, &sound}, {&sound, &broken}}) {
      const DistillationOptions options{.beta = beta, .reduction = Reduction::none};
      const LossAndGradient found =
          distillation_loss_with_gradient(array({4}, {1, 0, 1, 1}), *logits, *teacher, options, {}, context());
      EXPECT_TRUE(holds(found.loss, {kNan, kNan, kNan, 0}));
      EXPECT_TRUE(holds(found.gradient, {kNan, kNan, 0, 0, kNan, kNan, 0, 0}));
    }
  }
}

// As a linear head uses it.
TEST_P(DistillationEdge, AStateGivesTheLossAloneAndAnySlicesGradientInAHalf) {
  constexpr int kWidth = 5000;
  const Array logits = array({1, kWidth}, waves(kWidth, 0));
  const Array teacher = array({1, kWidth}, waves(kWidth, 1));
  for (const double beta : kBetas) {
    const Expected expected = reference(logits, teacher, beta);
    const auto expect_slice = [&](int width, const std::optional<View>& state) {
      const auto first = [&](const View& whole) { return whole.restrided({1, width}, whole.strides()); };
      const Distillation definition{first(logits), first(teacher), {.beta = beta, .state = state}};
      const Context own = context();
      const Array loss = array({}, {0});
      const Array gradient = array({1, width}, Values(width), DType::bfloat16);
      RowCall call = definition.check(own);
      definition.run_into(call, loss, gradient);
      EXPECT_TRUE(holds(loss, {static_cast<double>(expected.loss.value)}, 1e-5));
      if (width == 0) return;
      EXPECT_LT(relative_error(gradient, expected.gradient), 0x1p-8);
    };
    expect_slice(kWidth, {});
    const Tensor state = distillation_state(logits, teacher, {.beta = beta}, {}, context());
    for (const int width : {0, 1200}) expect_slice(width, state);
  }
}

}  // namespace
}  // namespace sumexp::test
