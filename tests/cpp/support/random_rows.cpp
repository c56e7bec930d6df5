#include "support/random_rows.hpp"

#include <bit>

namespace sumexp::test {

RandomRows::RandomRows(Scenario& scenario, const Features& features) : scenario_(scenario) {
  choose_shape(features.several_axes && scenario.chance(0.2));
  x = &scenario.input("x", scenario.floating_dtype(), shape);
  widen_for(x->dtype());
  rule.sign = features.sign;
  biases_.assign(shape.product(), 0);
  hidden_.assign(shape.product(), false);
  choose_scaling();
  if (features.mask && scenario.chance(0.55)) choose_masks(features.all_scores);
  Values logits = random_logits();
  if (!x->broadcasted()) spoil(logits, features);
  assign_x(logits);
  if (features.all_scores && scenario.chance(0.3)) choose_sink(features.broken_rows);
}

void RandomRows::choose_shape(bool several_axes) {
  Scenario& random = scenario_;
  const auto most = static_cast<std::int64_t>(setting("SUMEXP_TEST_ELEMENTS", random.device().is_cuda() ? 2e6 : 5e5));
  // Planners change course near powers of two.
  const auto size_up_to = [&](std::int64_t limit) {
    const std::int64_t size = random.log_uniform(1, std::max<std::int64_t>(limit, 1));
    const auto power = static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(size)));
    return random.chance(0.6) ? size : std::max<std::int64_t>(power + random.integer(-1, 1), 1);
  };
  const std::int64_t width = size_up_to(std::min<std::int64_t>(most, random.chance(0.5) ? 600'000 : 600));
  std::int64_t rest = size_up_to((random.chance(0.2) ? most : std::min<std::int64_t>(most, 30'000)) / width);
  std::int64_t places = width;

  const auto add = [&](std::int64_t& left, std::int64_t dimensions, bool is_reduced) {
    for (; dimensions > 0; --dimensions) {
      const std::int64_t size = dimensions == 1 ? left : size_up_to(left);
      left = std::max<std::int64_t>(left / size, 1);
      const auto at =
          static_cast<int>(is_reduced && random.chance(0.4) ? shape.size() : random.integer(0, shape.size()));
      shape.insert(at, size);
      reduced_.insert(reduced_.begin() + at, is_reduced);
    }
  };
  if (rest < 4 && width < most / 8 && random.chance(0.6)) rest = random.integer(2, 8);
  add(rest, random.one_of({0, 1, 1, 1, 1, 2, 2, 2, 3, 4}), false);
  add(places, several_axes ? random.integer(2, 3) : 1, true);

  Dims axes;
  Dims place_shape = shape;
  for (int d = shape.size() - 1; d >= 0; --d) {
    if (reduced_[d]) axes.push_back(random.chance(0.5) ? d : d - shape.size());
    if (reduced_[d]) axis = d;
    if (!reduced_[d]) place_shape[d] = 1;
  }
  options.axis = axes.size() == shape.size() && random.chance(0.5) ? Axes::all() : Axes(random.note("axes", axes));
  row_starts_ = offsets_of(row_shape(true), View::c_strides(shape));
  place_offsets_ = offsets_of(place_shape, View::c_strides(shape));
}

Dims RandomRows::row_shape(bool keepdims) const {
  Dims rows;
  for (int d = 0; d < shape.size(); ++d) {
    if (!reduced_[d] || keepdims) rows.push_back(reduced_[d] ? 1 : shape[d]);
  }
  return rows;
}

Dims RandomRows::broadcastable(Dims dims, bool may_drop_dimensions) {
  if (scenario_.chance(0.4)) return dims;
  for (int d = 0; d < dims.size(); ++d) {
    if (scenario_.chance(may_drop_dimensions && reduced_[d] ? 0.1 : 0.5)) dims[d] = 1;
  }
  while (may_drop_dimensions && !dims.empty() && dims[0] == 1 && scenario_.chance(0.5)) dims.erase(0);
  return dims;
}

void RandomRows::choose_scaling() {
  Scenario& random = scenario_;
  const auto temperature = [&] { return std::exp(random.uniform(-1.5, 2.5)); };
  temperatures_.assign(count(), 1);
  if (random.chance(0.25)) {
    temperatures_.assign(count(), random.note("temperature", temperature()));
    options.temperature = temperatures_[0];
  } else if (random.chance(0.2)) {
    const DType dtype = random.chance(0.7) ? DType::float32 : random.floating_dtype();
    const Array& array = random.input("temperature", dtype, broadcastable(row_shape(), false), temperature);
    options.temperature = array;
    temperatures_ = array.assigned(row_shape());
    rule.temperature_is_array = true;
  }
  if (random.chance(0.15)) options.softcap = rule.softcap = random.note("softcap", random.uniform(2, 50));
}

void RandomRows::choose_masks(bool all_scores) {
  using enum DType;
  Scenario& random = scenario_;
  if (all_scores && random.chance(0.4)) {
    const double hiding = random.one_of({0.0, 0.3});
    const DType dtype = random.chance(0.6) ? x->dtype() : random.floating_dtype();
    const Array& bias = random.input("bias", dtype, broadcastable(shape, true),
                                     [&] { return random.chance(hiding) ? -kInf : random.normal(); });
    options.bias = bias;
    biases_ = bias.assigned(shape);
    rule.has_bias = true;
    for (std::size_t i = 0; i < biases_.size(); ++i) hidden_[i] = biases_[i] == -kInf;
  }
  if (random.chance(0.5)) {
    const DType dtype = random.chance(0.6) ? boolean : static_cast<DType>(random.integer(0, static_cast<int>(uint64)));
    // Runs of kept and hidden places. A value that keeps may have an empty low byte, and one that hides a sign.
    const double flip = random.one_of({0.5, 0.05, 2.0 / static_cast<double>(width())});
    const double kept = size_of(dtype) == 1 ? 127 : 256;
    bool keeps = random.chance(0.7);
    const Array& mask = random.input("mask", dtype, broadcastable(shape, true), [&] {
      keeps = keeps != random.chance(flip);
      return keeps ? kept : random.one_of({0.0, -0.0});
    });
    options.mask = mask;
    const Values keep = mask.assigned(shape);
    for (std::size_t i = 0; i < keep.size(); ++i) hidden_[i] = hidden_[i] || keep[i] == 0;
  }
  if (all_scores && row_shape().size() + 1 == shape.size()) choose_spans();
  rule.empty_is_zero = options.bias || options.mask || options.lengths || options.causal || options.window;
}

void RandomRows::choose_spans() {
  Scenario& random = scenario_;
  const auto length = [&] { return static_cast<double>(random.integer(-1 - width() / 8, width() + 1 + width() / 8)); };
  Values lengths(count(), kInf);
  if (random.chance(0.1)) {
    lengths.assign(count(), random.note("lengths", length()));
    options.lengths = lengths[0];
  } else if (random.chance(0.3)) {
    const DType dtype = random.one_of({DType::int32, DType::int64});
    const Array& array = random.input("lengths", dtype, broadcastable(row_shape(), false), length);
    options.lengths = array;
    lengths = array.assigned(row_shape());
  }
  const bool has_queries = axis > 0 && axis == shape.size() - 1;
  options.causal = has_queries && random.note("causal", random.chance(0.3));
  Window window;
  if (has_queries && random.chance(0.6)) {
    const auto side = [&](const char* name) -> std::optional<std::int64_t> {
      if (random.chance(0.2)) return {};
      const std::int64_t reach = random.chance(0.5) ? random.log_uniform(1, width()) - 1 : random.integer(0, width());
      return random.note(name, random.chance(0.15) ? -reach : reach);
    };
    options.window = window = {side("left"), side("right")};
  }
  for (std::int64_t row = 0; row < count(); ++row) {
    for (std::int64_t j = 0; j < width(); ++j) {
      const std::int64_t ahead = has_queries ? j - (row % shape[axis - 1] + width() - shape[axis - 1]) : 0;
      const bool is_outside = (window.left && ahead < -*window.left) || (window.right && ahead > *window.right);
      if (is_outside || (options.causal && ahead > 0) || static_cast<double>(j) >= lengths[row])
        hidden_[index(row, j)] = true;
    }
  }
}

// Mostly near the scores, where it matters.
void RandomRows::choose_sink(bool may_be_nan) {
  Scenario& random = scenario_;
  const double typical =
      rule.score(values[random.integer(0, std::ssize(values) - 1)], temperatures_[0], 0, false).value;
  const double centre = std::isfinite(typical) && random.chance(0.8) ? typical : 0;
  const double spread = random.one_of({3.0, 3.0, 40.0});
  const auto sink = [&]() -> double {
    if (random.chance(0.1)) return may_be_nan && random.chance(0.3) ? kNan : -kInf;
    return static_cast<float>(centre + spread * random.normal());
  };
  if (random.chance(0.3)) {
    sinks_.assign(count(), random.note("sink", sink()));
    options.sink = sinks_[0];
    return;
  }
  const Array& array = random.input("sink", random.floating_dtype(), broadcastable(row_shape(), false), sink);
  widen_for(array.dtype());
  options.sink = array;
  sinks_ = array.assigned(row_shape());
}

Distribution RandomRows::softmax(std::int64_t row) const {
  std::vector<Score> all = scores(row);
  if (!options.sink) return {all, rule};
  // The highest score meets the sink after it has been divided by the temperature, which rounds it.
  Real highest = -kInf;
  for (const Score& score : all) highest = std::max(highest, score.value);
  const Real epsilon = rule.accumulator == DType::float32 ? 0x1p-23 : 0x1p-52;
  all.push_back({sinks_[row], temperatures_[row] != 1 && std::isfinite(highest) ? epsilon * std::abs(highest) : 0, 0});
  return {all, rule};
}

Values RandomRows::random_logits() {
  Scenario& random = scenario_;
  const double spread = random.note("spread", random.one_of({3.0, 3.0, 3.0, 1e-3, 0.0, 25.0}));
  const double offset = random.note("offset", random.one_of({0.0, 0.0, 0.0, 200.0, -1000.0}));
  const double rise = random.note("rise", random.one_of({0.0, 0.0, 0.0, 40.0, -40.0})) / static_cast<double>(width());
  const bool has_ties = random.note("ties", random.chance(0.2));
  const bool has_winner = random.note("winner", random.chance(0.15));
  Values logits(shape.product());
  for (std::int64_t row = 0; row < count(); ++row) {
    for (std::int64_t j = 0; j < width(); ++j) {
      const double value = offset + rise * static_cast<double>(j) + spread * random.normal();
      logits[index(row, j)] = has_ties ? std::round(value) : value;
    }
    if (has_winner) logits[index(row, random.integer(0, width() - 1))] += 25;
  }
  return logits;
}

void RandomRows::spoil(Values& logits, const Features& features) {
  Scenario& random = scenario_;
  const double banned = -kInf * features.sign;
  const bool bans = random.note("bans", features.minus_infinity && random.chance(0.25));
  const bool breaks = random.note("broken rows", features.broken_rows && random.chance(0.2));
  for (std::int64_t row = 0; row < count(); ++row) {
    const std::int64_t spared = breaks && random.chance(0.2) ? width() : random.integer(0, width() - 1);
    const bool bans_prefix = bans && random.chance(0.4);
    for (std::int64_t j = 0; j < width(); ++j) {
      double& logit = logits[index(row, j)];
      if (j != spared && ((bans_prefix && j < spared) || (bans && random.chance(0.2)))) logit = banned;
      if (is_hidden(index(row, j)) && random.chance(0.3)) logit = random.one_of({kNan, kInf, -kInf});
    }
    if (breaks && random.chance(0.3))
      logits[index(row, random.integer(0, width() - 1))] = random.one_of({kNan, -banned});
  }
}

void RandomRows::assign_x(const Values& new_values) {
  x->assign(new_values);
  values = x->assigned();
}

std::vector<Score> RandomRows::scores(std::int64_t row, const Values& logits, const ScoreRule& by) const {
  std::vector<Score> scores(width());
  for (std::int64_t j = 0; j < width(); ++j) {
    const std::int64_t i = index(row, j);
    scores[j] = by.score(logits[i], temperatures_[row], biases_[i], hidden_[i]);
  }
  return scores;
}

void RandomRows::widen_for(DType dtype) {
  if (dtype == DType::float64) rule.accumulator = dtype;
}

}  // namespace sumexp::test
