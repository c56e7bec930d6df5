// The softmax family against the reference, over random dtypes, shapes, axes, layouts, scores and plans.
#include <numeric>
#include <set>

#include "support/random_rows.hpp"

namespace sumexp::test {
namespace {

using SoftmaxProperty = PropertyTest;
SUMEXP_TEST_ON(every_batch(), SoftmaxProperty);

using Forward = Tensor (*)(const View&, const SoftmaxOptions&, const Context&);
using ForwardInto = void (*)(const View&, const View&, const SoftmaxOptions&, const Context&);
using Backward = Tensor (*)(const View&, const Saved&, const SoftmaxOptions&, const Context&);
using BackwardInto = void (*)(const View&, const Saved&, const View&, const SoftmaxOptions&, const Context&);

struct Kind {
  double sign = 1;
  bool log = false;
};

DType choose_result_dtype(Scenario& scenario, RandomRows& rows) {
  if (scenario.chance(0.25)) rows.options.dtype = scenario.note("dtype", scenario.floating_dtype());
  const DType dtype = rows.options.dtype.value_or(rows.x->dtype());
  rows.widen_for(dtype);
  return dtype;
}

std::vector<Bounded> forward_reference(const RandomRows& rows, bool log) {
  std::vector<Bounded> expected(rows.shape.product());
  for (std::int64_t row = 0; row < rows.count(); ++row) {
    const Distribution softmax = rows.softmax(row);
    for (std::int64_t j = 0; j < rows.width(); ++j)
      expected[rows.index(row, j)] = log ? softmax.log_p[j] : softmax.p[j];
  }
  return expected;
}

void check_forward(Scenario& scenario, Forward function, ForwardInto into, Kind kind) {
  RandomRows rows(scenario, {.several_axes = true, .all_scores = true, .broken_rows = true, .sign = kind.sign});
  const DType dtype = choose_result_dtype(scenario, rows);
  const std::optional<View> out = scenario.destination(dtype, rows.shape, *rows.x);
  scenario.run([&](const Context& context) {
    if (out) into(*rows.x, *out, rows.options, context);
    return std::vector{out ? Tensor(*out, nullptr) : function(*rows.x, rows.options, context)};
  });
  scenario.expect(0, rows.shape, dtype, rows.rule.accumulator, forward_reference(rows, kind.log));
}

std::vector<Bounded> backward_reference(const RandomRows& rows, const Values& y, const Values& grad, bool log) {
  const Real underflow = rows.rule.accumulator == DType::float32 ? 0x1p-126 : 0x1p-1074;
  std::vector<Bounded> expected(y.size());
  for (std::int64_t row = 0; row < rows.count(); ++row) {
    const std::vector<Score> scores = rows.scores(row);
    std::vector<Bounded> terms;
    bool is_empty = true;
    for (std::int64_t j = 0; j < rows.width(); ++j) {
      const std::int64_t i = rows.index(row, j);
      if (scores[j].hidden) continue;
      terms.emplace_back(log ? grad[i] : Real{grad[i]} * y[i]);
      is_empty = is_empty && y[i] == -kInf;
    }
    const Bounded sum = sum_of(terms);
    for (std::int64_t j = 0; j < rows.width() && !is_empty; ++j) {
      const std::int64_t i = rows.index(row, j);
      if (scores[j].hidden) continue;
      const Real p = log ? std::exp(Real{y[i]}) : y[i];
      const Bounded probability(p, log && p > 0 ? p * (1 - y[i] / 8) : p, underflow);
      expected[i] = (log ? grad[i] - probability * sum : probability * (grad[i] - sum)) * scores[j].slope;
      expected[i].inherited += underflow;
    }
  }
  return expected;
}

void check_backward(Scenario& scenario, Backward function, BackwardInto into, Kind kind) {
  RandomRows rows(scenario, {.several_axes = true, .all_scores = true, .sign = kind.sign});
  const DType dtype = choose_result_dtype(scenario, rows);
  Array& y = scenario.input("y", rows.x->dtype(), rows.shape, false);
  const std::vector<Bounded> forward = forward_reference(rows, kind.log);
  y.assign(scenario.values(y.size(), [&, i = 0]() mutable { return static_cast<double>(forward[i++].value); }));
  Array& grad = scenario.input("grad", scenario.chance(0.8) ? y.dtype() : scenario.floating_dtype(), rows.shape);
  grad.assign(scenario.values(grad.size(), [&, i = 0]() mutable {
    return rows.is_hidden(i++) && !grad.broadcasted() ? scenario.one_of({kNan, kInf, 1.0}) : scenario.normal();
  }));
  const Saved saved(y, rows.options.softcap ? std::optional<View>(*rows.x) : std::nullopt);
  const std::optional<View> out = scenario.destination(dtype, rows.shape, scenario.chance(0.5) ? grad : y);
  scenario.run([&](const Context& context) {
    if (out) into(grad, saved, *out, rows.options, context);
    return std::vector{out ? Tensor(*out, nullptr) : function(grad, saved, rows.options, context)};
  });
  scenario.expect(0, rows.shape, dtype, rows.rule.accumulator,
                  backward_reference(rows, y.assigned(), grad.assigned(), kind.log));
}

TEST_P(SoftmaxProperty, Softmax) {
  for_each_scenario([](Scenario& scenario) { check_forward(scenario, softmax, softmax, {}); });
}

TEST_P(SoftmaxProperty, LogSoftmax) {
  for_each_scenario([](Scenario& scenario) { check_forward(scenario, log_softmax, log_softmax, {.log = true}); });
}

TEST_P(SoftmaxProperty, Softmin) {
  for_each_scenario([](Scenario& scenario) { check_forward(scenario, softmin, softmin, {.sign = -1}); });
}

TEST_P(SoftmaxProperty, SoftmaxBackward) {
  for_each_scenario([](Scenario& scenario) {
    scenario.note("softmin", scenario.chance(0.3))
        ? check_backward(scenario, softmin_backward, softmin_backward, {.sign = -1})
        : check_backward(scenario, softmax_backward, softmax_backward, {});
  });
}

TEST_P(SoftmaxProperty, LogSoftmaxBackward) {
  for_each_scenario(
      [](Scenario& scenario) { check_backward(scenario, log_softmax_backward, log_softmax_backward, {.log = true}); });
}

TEST_P(SoftmaxProperty, LogSumExp) {
  for_each_scenario([](Scenario& scenario) {
    RandomRows rows(scenario, {.several_axes = true, .all_scores = true, .broken_rows = true});
    const DType dtype = choose_result_dtype(scenario, rows);
    rows.options.keepdims = scenario.note("keepdims", scenario.chance(0.3));
    scenario.run([&](const Context& context) { return std::vector{logsumexp(*rows.x, rows.options, context)}; });
    std::vector<Bounded> expected(rows.count());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      expected[row] = rows.softmax(row).logsumexp;
    }
    scenario.expect(0, rows.row_shape(rows.options.keepdims), dtype, rows.rule.accumulator, expected);
  });
}

TEST_P(SoftmaxProperty, LogSumExpBackward) {
  for_each_scenario([](Scenario& scenario) {
    RandomRows rows(scenario, {.several_axes = true, .all_scores = true});
    const DType dtype = choose_result_dtype(scenario, rows);
    rows.options.keepdims = scenario.note("keepdims", scenario.chance(0.3));
    const Array& grad =
        scenario.input("grad", dtype, rows.row_shape(rows.options.keepdims), [&] { return scenario.normal(); });
    scenario.run(
        [&](const Context& context) { return std::vector{logsumexp_backward(grad, *rows.x, rows.options, context)}; });
    const Values upstream = grad.assigned();
    std::vector<Bounded> expected(rows.shape.product());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      const std::vector<Score> scores = rows.scores(row);
      const Distribution softmax = rows.softmax(row);
      for (std::int64_t j = 0; j < rows.width(); ++j) {
        expected[rows.index(row, j)] = softmax.p[j] * scores[j].slope * upstream[row];
      }
    }
    scenario.expect(0, rows.shape, rows.x->dtype(), rows.rule.accumulator, expected);
  });
}

// Two places may change order only where the rounding of their scores allows it.
void check_ranking(const std::vector<Score>& scores, const std::vector<std::int64_t>& chosen) {
  ASSERT_EQ(std::set(chosen.begin(), chosen.end()).size(), chosen.size()) << "an index is repeated";
  if (std::any_of(scores.begin(), scores.end(), [](const Score& score) { return std::isnan(score.value); })) return;
  std::vector<std::int64_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + std::ssize(chosen), order.end(), [&](auto a, auto b) {
    return std::tuple(scores[a].hidden, -scores[a].value, a) < std::tuple(scores[b].hidden, -scores[b].value, b);
  });
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    const Score& got = scores[chosen[i]];
    const Score& want = scores[order[i]];
    if (std::abs(got.value - want.value) < 2 * (got.rounding + want.rounding)) continue;
    ASSERT_EQ(chosen[i], order[i]) << "at rank " << i;
  }
}

TEST_P(SoftmaxProperty, TopK) {
  for_each_scenario([](Scenario& scenario) {
    RandomRows rows(scenario, {.all_scores = true, .broken_rows = true});
    const DType dtype = choose_result_dtype(scenario, rows);
    const std::int64_t most = std::min<std::int64_t>(rows.width(), scenario.one_of({8, 64, 64, 300, 20'000}));
    const Selection selection{scenario.note("k", scenario.chance(0.2) ? most : scenario.log_uniform(1, most)),
                              scenario.note("renormalize", scenario.chance(0.4)),
                              scenario.note("log", scenario.chance(0.4))};
    const Values indices = scenario.run([&](const Context& context) {
      const TopK top = topk_softmax(*rows.x, selection, rows.options, context);
      return std::vector{top.values, top.indices};
    })[1];

    Dims shape = rows.shape;
    shape[rows.axis] = selection.k;
    const std::int64_t stride = View::c_strides(shape)[rows.axis];
    const std::vector<std::int64_t> starts = offsets_of(rows.row_shape(true), View::c_strides(shape));
    std::vector<Bounded> expected(shape.product());
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      const std::vector<Score> scores = rows.scores(row);
      std::vector<std::int64_t> chosen;
      std::vector<Score> kept;
      for (std::int64_t i = 0; i < selection.k; ++i) {
        chosen.push_back(static_cast<std::int64_t>(indices.at(starts[row] + i * stride)));
        ASSERT_TRUE(chosen[i] >= 0 && chosen[i] < rows.width()) << "index " << chosen[i] << " in row " << row;
        kept.push_back(scores[chosen[i]]);
      }
      ASSERT_NO_FATAL_FAILURE(check_ranking(scores, chosen)) << "in row " << row;
      const Distribution softmax = selection.renormalize ? Distribution(kept, rows.rule) : rows.softmax(row);
      for (std::int64_t i = 0; i < selection.k; ++i) {
        expected[starts[row] + i * stride] =
            (selection.log ? softmax.log_p : softmax.p)[selection.renormalize ? i : chosen[i]];
      }
    }
    scenario.expect(0, shape, dtype, rows.rule.accumulator, expected);
    scenario.expect(1, shape, DType::int64, rows.rule.accumulator, {});
  });
}

}  // namespace
}  // namespace sumexp::test
