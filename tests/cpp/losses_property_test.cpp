// The losses against the reference, over random dtypes, shapes, axes, layouts, options, shards and plans.
#include "support/shards.hpp"

namespace sumexp::test {
namespace {

using LossProperty = PropertyTest;
SUMEXP_TEST_ON(every_batch(), LossProperty);

// Class indices. The logits of ignored rows turn to NaN.
struct Targets {
  Targets(Scenario& scenario, RandomRows& rows) : ignore_index(scenario.one_of({-100, -100, -1, 0})) {
    const double ignoring = scenario.one_of({0.0, 0.3});
    const DType dtype = scenario.one_of({DType::int32, DType::int64});
    array = &scenario.input("target", dtype, rows.row_shape(), [&] {
      const std::int64_t last = rows.width() - 1;
      const std::int64_t target = scenario.chance(0.2) ? last * scenario.integer(0, 1) : scenario.integer(0, last);
      return static_cast<double>(scenario.chance(ignoring) ? ignore_index : target);
    });
    for (const double value : array->assigned()) classes.push_back(static_cast<std::int64_t>(value));
    Values logits = rows.values;
    for (std::int64_t row = 0; row < rows.count() && !rows.x->broadcasted(); ++row) {
      if (ignores(row)) logits[rows.index(row, scenario.integer(0, rows.width() - 1))] = kNan;
    }
    rows.assign_x(logits);
    scenario.note("ignore_index", ignore_index);
  }

  [[nodiscard]] bool ignores(std::int64_t row) const { return classes[row] == ignore_index; }

  std::int64_t ignore_index;
  const Array* array;
  std::vector<std::int64_t> classes;
};

const Array& random_upstream(Scenario& scenario, const RandomRows& rows, const Dims& shape) {
  return scenario.input("grad", rows.rule.accumulator, shape, [&] { return scenario.normal(); });
}

// A new array for the gradient of a slice, or the slice itself.
std::optional<View> random_out(Scenario& scenario, const RandomRows& rows, const RandomShards& shards) {
  const std::optional<View> whole = scenario.destination(rows.x->dtype(), rows.shape, *rows.x);
  return whole ? std::optional(shards.slice_of(*whole)) : whole;
}

class CrossEntropyCase {
 public:
  explicit CrossEntropyCase(Scenario& scenario) : scenario_(scenario), rows_(scenario, {}), weights_(rows_.width(), 1) {
    options_ = {.axis = rows_.axis, .temperature = rows_.options.temperature, .softcap = rows_.options.softcap};
    choose_targets();
    if (scenario.chance(0.3)) {
      const DType dtype = scenario.chance(0.7) ? rows_.rule.accumulator : scenario.floating_dtype();
      const Array& weights =
          scenario.input("class_weight", dtype, {rows_.width()}, [&] { return scenario.uniform(0.1, 2); });
      options_.class_weight = weights;
      weights_ = weights.assigned();
    }
    if (scenario.chance(0.25)) options_.label_smoothing = scenario.note("label_smoothing", 0.125);
    if (scenario.chance(0.2)) options_.z_loss = scenario.note("z_loss", 1e-3);
    options_.reduction = static_cast<Reduction>(scenario.note("reduction", scenario.integer(0, 2)));
    if (options_.reduction == Reduction::mean) choose_divisor();
  }

  void check() {
    RandomShards shards(scenario_, rows_);
    const auto through = [&](auto function) {
      return [&, function](int slice, const Shard& shard, const Context& context) {
        options_.shard = shard;
        options_.mask = shards.mask(slice);
        return function(shards.slice_of(*rows_.x, slice), targets_ ? View(*target_) : shards.slice_of(*target_, slice),
                        options_, context);
      };
    };
    shards.exchange(through(cross_entropy_state), through(merge_cross_entropy_states));
    options_.shard = shards.shard();
    options_.mask = shards.mask();
    const View logits = shards.slice_of(*rows_.x);
    const View target = targets_ ? View(*target_) : shards.slice_of(*target_);

    const Dims loss_shape = options_.reduction == Reduction::none ? rows_.row_shape() : Dims();
    const std::string form = scenario_.note("form", scenario_.one_of({"loss", "backward", "both", "both, no grad"}));
    const Array& grad = random_upstream(scenario_, rows_, scenario_.chance(0.2) ? Dims() : loss_shape);
    const Destination destination{form == "loss" ? std::nullopt : random_out(scenario_, rows_, shards)};
    scenario_.run([&](const Context& context) -> std::vector<Tensor> {
      if (form == "loss") return {cross_entropy(logits, target, options_, context)};
      if (form == "backward") return {cross_entropy_backward(grad, logits, target, options_, destination, context)};
      const auto upstream = form == "both" ? std::optional<View>(grad) : std::nullopt;
      auto [loss, gradient, divisor] =
          cross_entropy_with_gradient(upstream, logits, target, options_, destination, context);
      return {loss, gradient};
    });

    compute_reference(form == "both, no grad" ? Values(rows_.count(), 1) : grad.assigned(rows_.row_shape()));
    const DType accumulator = rows_.rule.accumulator;
    if (form != "backward") scenario_.expect(0, loss_shape, accumulator, accumulator, losses_);
    if (form == "loss") return;
    scenario_.expect(form == "backward" ? 0 : 1, logits.shape(), logits.dtype(), accumulator,
                     shards.slice_of(gradient_));
  }

 private:
  void choose_targets() {
    if (scenario_.chance(0.75)) {
      target_ = targets_.emplace(scenario_, rows_).array;
      options_.ignore_index = targets_->ignore_index;
      return;
    }
    const DType dtype = scenario_.chance(0.7) ? rows_.x->dtype() : scenario_.floating_dtype();
    Array& target = scenario_.input("target", dtype, rows_.shape);
    target.assign(scenario_.values(target.size(), [&, i = -1]() mutable {
      if (rows_.is_hidden(++i) && !target.broadcasted()) return scenario_.one_of({kNan, 0.0, 0.5});
      return rows_.values[i] == -kInf ? 0 : scenario_.uniform(0, 2) / static_cast<double>(rows_.width());
    }));
    target_ = &target;
    probabilities_ = target.assigned();
  }

  void choose_divisor() {
    if (scenario_.chance(0.3)) {
      divisor_ = 37;
      const bool is_array = scenario_.note("normalizer is an array", scenario_.chance(0.5));
      options_.normalizer = 37.0;
      if (is_array)
        options_.normalizer =
            scenario_.input("normalizer", scenario_.floating_dtype(), Dims(), std::function([] { return 37.0; }));
      return;
    }
    divisor_ = targets_ ? 0 : rows_.count();
    for (std::int64_t row = 0; targets_ && row < rows_.count(); ++row) {
      if (!targets_->ignores(row)) divisor_ += weights_[targets_->classes[row]];
    }
  }

  void compute_reference(const Values& upstream) {
    losses_.resize(rows_.count());
    gradient_.resize(rows_.shape.product());
    const Real smoothing = options_.label_smoothing;
    for (std::int64_t row = 0; row < rows_.count(); ++row) {
      if (targets_ && targets_->ignores(row)) continue;
      const std::vector<Score> scores = rows_.scores(row);
      const Distribution softmax(scores, rows_.rule);
      const Real visible = std::ranges::count(scores, false, &Score::hidden);
      std::vector<Bounded> shares;
      std::vector<Bounded> terms;
      for (std::int64_t j = 0; j < rows_.width(); ++j) {
        const bool hidden = scores[j].hidden;
        const Real given = targets_ ? (targets_->classes[row] == j ? 1 : 0)
                           : hidden ? 0
                                    : probabilities_[rows_.index(row, j)];
        shares.emplace_back((given * (1 - smoothing) + (hidden ? 0 : smoothing / visible)) * weights_[j]);
        terms.push_back(-shares[j] * softmax.log_p[j]);
      }
      const Bounded z_term = options_.z_loss * softmax.logsumexp;
      const Bounded mass = sum_of(shares) + 2 * z_term;
      losses_[row] = sum_of(terms) + z_term * softmax.logsumexp;
      for (std::int64_t j = 0; j < rows_.width() && !softmax.is_empty(); ++j) {
        gradient_[rows_.index(row, j)] =
            (mass * softmax.p[j] - shares[j]) * scores[j].slope * (upstream[row] / divisor_);
      }
    }
    if (options_.reduction != Reduction::none) losses_ = {divisor_ == 0 ? kNan : sum_of(losses_) * (1 / divisor_)};
  }

  Scenario& scenario_;
  RandomRows rows_;
  LossOptions options_;
  std::optional<Targets> targets_;
  const Array* target_ = nullptr;
  Values probabilities_;
  Values weights_;
  Real divisor_ = 1;
  std::vector<Bounded> losses_;
  std::vector<Bounded> gradient_;
};

TEST_P(LossProperty, CrossEntropy) {
  for_each_scenario([](Scenario& scenario) { CrossEntropyCase(scenario).check(); });
}

// The sum of p * values.
Bounded mean_of(const Distribution& softmax, std::vector<Bounded> values) {
  for (std::size_t j = 0; j < values.size(); ++j) values[j] = softmax.p[j] * values[j];
  return sum_of(values);
}

TEST_P(LossProperty, TokenLogprobs) {
  for_each_scenario([](Scenario& scenario) {
    RandomRows rows(scenario, {});
    const Targets targets(scenario, rows);
    LogprobOptions options{rows.axis, rows.options.temperature, rows.options.softcap, targets.ignore_index,
                           scenario.note("return_entropy", scenario.chance(0.6))};
    RandomShards shards(scenario, rows);
    shards.exchange_logprobs(*targets.array, options);

    const View logits = shards.slice_of(*rows.x);
    const Array& logp_grad = random_upstream(scenario, rows, rows.row_shape());
    const Array& entropy_grad = random_upstream(scenario, rows, rows.row_shape());
    const bool through_entropy = scenario.note("through entropy", options.return_entropy && scenario.chance(0.8));
    const Destination destination{random_out(scenario, rows, shards)};
    scenario.run([&](const Context& context) {
      const TokenLogprobs result = token_logprobs(logits, *targets.array, options, context);
      return std::vector{
          result.logp, result.entropy.value_or(result.logp),
          token_logprobs_backward(logp_grad, through_entropy ? std::optional<View>(entropy_grad) : std::nullopt, logits,
                                  *targets.array, options, destination, context)};
    });

    const Values first = logp_grad.assigned();
    const Values second = through_entropy ? entropy_grad.assigned() : Values(rows.count());
    std::vector<Bounded> logp(rows.count());
    std::vector<Bounded> entropy(rows.count());
    std::vector<Bounded> gradient(rows.shape.product());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      if (targets.ignores(row)) continue;
      const std::vector<Score> scores = rows.scores(row);
      const Distribution softmax(scores, rows.rule);
      logp[row] = softmax.log_p[targets.classes[row]];
      entropy[row] = -mean_of(softmax, softmax.log_p);
      for (std::int64_t j = 0; j < rows.width() && !softmax.is_empty(); ++j) {
        const Bounded of_logp = Bounded(j == targets.classes[row] ? 1 : 0) - softmax.p[j];
        const Bounded of_entropy = -softmax.p[j] * (softmax.log_p[j] + entropy[row]);
        gradient[rows.index(row, j)] = (first[row] * of_logp + second[row] * of_entropy) * scores[j].slope;
      }
    }
    const DType accumulator = rows.rule.accumulator;
    scenario.expect(0, rows.row_shape(), accumulator, accumulator, logp);
    if (options.return_entropy) scenario.expect(1, rows.row_shape(), accumulator, accumulator, entropy);
    scenario.expect(2, logits.shape(), logits.dtype(), accumulator, shards.slice_of(gradient));
  });
}

TEST_P(LossProperty, KlDivergence) {
  for_each_scenario([](Scenario& scenario) {
    RandomRows rows(scenario, {});
    Array& q =
        scenario.input("q", scenario.chance(0.7) ? rows.x->dtype() : scenario.floating_dtype(), rows.shape, false);
    rows.widen_for(q.dtype());
    // Either unrelated to p, or close to it, as late in distillation.
    Values q_values = rows.random_logits();
    const bool is_close = scenario.note("close", scenario.chance(0.4));
    for (std::size_t i = 0; i < q_values.size(); ++i) {
      const bool is_banned = rows.values[i] == -kInf;
      if (is_banned ? scenario.chance(0.5) : is_close) q_values[i] = rows.values[i] + scenario.normal() / 16;
    }
    q.assign(q_values);
    q_values = q.assigned();
    const DivergenceOptions options{rows.axis, rows.options.temperature, rows.options.softcap, rows.options.mask};
    const Array& grad = random_upstream(scenario, rows, rows.row_shape());
    const Values divergences = scenario.run([&](const Context& context) {
      return std::vector{kl_divergence(*rows.x, q, options, context),
                         kl_divergence_backward(grad, *rows.x, q, Side::p, options, context),
                         kl_divergence_backward(grad, *rows.x, q, Side::q, options, context)};
    })[0];
    EXPECT_GE(*std::min_element(divergences.begin(), divergences.end()), 0);

    const Values upstream = grad.assigned();
    std::vector<Bounded> divergence(rows.count());
    std::vector<Bounded> of_p(rows.shape.product());
    std::vector<Bounded> of_q(rows.shape.product());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      const std::vector<Score> scores = rows.scores(row);
      const Distribution first(scores, rows.rule);
      const std::vector<Score> q_scores = rows.scores(row, q_values);
      const Distribution second(q_scores, rows.rule);
      std::vector<Bounded> ratios(rows.width());
      for (std::int64_t j = 0; j < rows.width(); ++j) ratios[j] = first.log_p[j] - second.log_p[j];
      divergence[row] = mean_of(first, ratios);
      for (std::int64_t j = 0; j < rows.width() && !first.is_empty(); ++j) {
        of_p[rows.index(row, j)] = first.p[j] * (ratios[j] - divergence[row]) * scores[j].slope * upstream[row];
        of_q[rows.index(row, j)] = (second.p[j] - first.p[j]) * q_scores[j].slope * upstream[row];
      }
    }
    const DType accumulator = rows.rule.accumulator;
    scenario.expect(0, rows.row_shape(), accumulator, accumulator, divergence);
    scenario.expect(1, rows.shape, rows.x->dtype(), accumulator, of_p);
    scenario.expect(2, rows.shape, q.dtype(), accumulator, of_q);
  });
}

}  // namespace
}  // namespace sumexp::test
