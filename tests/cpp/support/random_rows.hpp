#pragma once

#include "support/scenario.hpp"

namespace sumexp::test {

// What a random problem may have.
struct Features {
  bool several_axes = false;
  bool all_scores = false;   // bias, lengths, causal, window and sink, besides the mask
  bool broken_rows = false;  // with a visible NaN or +inf, or nothing but -inf
  bool minus_infinity = true;
  bool mask = true;
  double sign = 1;
};

// Random scores with random options, and what the reference needs to know of them.
class RandomRows {
 public:
  RandomRows(Scenario& scenario, const Features& features);

  [[nodiscard]] std::int64_t count() const { return std::ssize(row_starts_); }
  [[nodiscard]] std::int64_t width() const { return std::ssize(place_offsets_); }
  // Where a place of a row lies in C order.
  [[nodiscard]] std::int64_t index(std::int64_t row, std::int64_t place) const {
    return row_starts_[row] + place_offsets_[place];
  }
  [[nodiscard]] bool is_hidden(std::int64_t index) const { return hidden_[index]; }
  [[nodiscard]] Dims row_shape(bool keepdims = false) const;

  // Values of one of several kinds that strain sums and peaks.
  Values random_logits();
  void assign_x(const Values& new_values);
  [[nodiscard]] std::vector<Score> scores(std::int64_t row) const { return scores(row, values); }
  [[nodiscard]] std::vector<Score> scores(std::int64_t row, const Values& logits) const {
    return scores(row, logits, rule);
  }
  [[nodiscard]] std::vector<Score> scores(std::int64_t row, const Values& logits, const ScoreRule& by) const;
  // With the sink as one more place, the last.
  [[nodiscard]] Distribution softmax(std::int64_t row) const;
  // Makes the accumulator wide enough for `dtype`.
  void widen_for(DType dtype);

  Dims shape;
  int axis = 0;  // the first, if there are several
  SoftmaxOptions options;
  ScoreRule rule;
  Array* x = nullptr;
  Values values;  // of x

 private:
  void choose_shape(bool several_axes);
  void choose_scaling();
  void choose_masks(bool all_scores);
  void choose_spans();
  void choose_sink(bool may_be_nan);
  void spoil(Values& logits, const Features& features);
  Dims broadcastable(Dims dims, bool may_drop_dimensions);

  Scenario& scenario_;
  std::vector<bool> reduced_;
  std::vector<std::int64_t> row_starts_;
  std::vector<std::int64_t> place_offsets_;
  Values temperatures_;  // a row
  Values sinks_;
  Values biases_;
  std::vector<bool> hidden_;
};

}  // namespace sumexp::test
