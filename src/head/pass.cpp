#include "head/pass.hpp"

#include <algorithm>
#include <utility>

#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"
#include "tensor/matmul_call.hpp"

namespace sumexp {
namespace {

// Calls `visitor(part)` for parts of at most `length`. An empty range has one too, which writes zeros to the sums.
template <class Visitor>
void for_each_part(std::int64_t start, std::int64_t stop, std::int64_t length, Visitor&& visitor) {
  do {
    visitor(Slice{start, std::min(start + length, stop)});
  } while ((start += length) < stop);
}

// A block's rows of the hidden gradient.
class HiddenSum {
 public:
  HiddenSum(const HeadOperands& head, const TokenBlock& block, const View& whole)
      : head_(head), block_(block), whole_(whole) {}

  void add(const LogitGradient& gradient, const Slice& classes) {
    const View weight = head_.student.weight.slice(0, classes);
    const bool is_rounded_once = whole_.dtype() == head_.accumulator ||
                                 (!gradient.factors && weight.shape()[0] == head_.student.weight.shape()[0]);
    bool has_share = sum_.has_value();
    if (!has_share) {
      sum_ = is_rounded_once && !head_.tokens.listed() ? whole_.slice(0, block_.rows)
                                                       : scratch(is_rounded_once ? whole_.dtype() : head_.accumulator);
    }
    for_tail_and_body(gradient.values, [&](const Slice& part) {
      multiply_matrices(gradient.values.slice(1, part), weight.slice(0, part), sum_.value(), head_.context,
                        {.accumulates = std::exchange(has_share, true)});
    });
    factors_ = gradient.factors;
  }

  void deliver() const {
    const View& sum = sum_.value();
    const View rows = !head_.tokens.listed()          ? whole_.slice(0, block_.rows)
                      : sum.dtype() == whole_.dtype() ? sum
                                                      : scratch(whole_.dtype());
    if (factors_) {
      scale_elements(sum, factors_->unsqueeze(1), rows, head_.context);
    } else if (rows.data() != sum.data()) {
      copy_elements(sum, rows, head_.context);
    }
    if (head_.tokens.listed()) head_.tokens.put_rows(rows, block_.rows, whole_);
  }

 private:
  [[nodiscard]] View scratch(DType dtype) const {
    return empty(block_.hidden.shape(), dtype, whole_.device(), head_.context);
  }

  const HeadOperands& head_;
  const TokenBlock& block_;
  const View& whole_;
  std::optional<View> sum_;
  std::optional<Tensor> factors_;  // only a chunk with all classes has any
};

void add_weight_share(const HeadOperands& head, const TokenBlock& block, const LogitGradient& gradient,
                      const View& sum) {
  View hidden = block.hidden;
  if (gradient.factors) {
    hidden = empty(hidden.shape(), hidden.dtype(), hidden.device(), head.context);
    scale_elements(block.hidden, gradient.factors->unsqueeze(1), hidden, head.context);
  }
  for_tail_and_body(gradient.values, [&](const Slice& part) {
    multiply_matrices(gradient.values.slice(1, part).transpose(), hidden, sum.slice(0, part), head.context,
                      {.accumulates = block.rows.start > 0});
  });
}

}  // namespace

void run_pass(const HeadOperands& head, Route& route, const plan::HeadPass& pass, const HeadGradients& gradients) {
  const KeptTokens& tokens = head.tokens;
  if (pass.takes_hidden && tokens.listed()) fill_with_zeros(gradients.hidden.value(), head.context);
  for_each_part(0, head.student.weight.shape()[0], pass.slab, [&](const Slice& slab) {
    std::optional<View> of_weight;
    if (pass.takes_weight) of_weight = gradients.weight.value().slice(0, slab);
    if (pass.sums_widely)
      of_weight = empty(of_weight.value().shape(), DType::float32, of_weight->device(), head.context);
    if (head.context.explanation != nullptr) return;

    for_each_part(0, tokens.count(), pass.tokens, [&](const Slice& rows) {
      TokenBlock block{rows, tokens.take_rows(head.student.hidden, rows), {}};
      if (head.teacher) block.teacher_hidden = tokens.take_rows(head.teacher->hidden, rows);
      std::optional<HiddenSum> of_hidden;
      if (pass.takes_hidden) of_hidden.emplace(head, block, gradients.hidden.value());
      const std::int64_t first = slab.start.value();
      for_each_part(first, slab.stop.value(), pass.classes, [&](const Slice& classes) {
        const std::optional<LogitGradient> gradient = route.take(block, classes);
        if (of_hidden) of_hidden->add(gradient.value(), classes);
        if (!of_weight) return;
        const Slice in_slab{classes.start.value() - first, classes.stop.value() - first};
        add_weight_share(head, block, gradient.value(), of_weight->slice(0, in_slab));
      });
      if (of_hidden) of_hidden->deliver();
    });
    if (pass.sums_widely) copy_elements(of_weight.value(), gradients.weight.value().slice(0, slab), head.context);
  });
}

std::int64_t block_bytes(const HeadOperands& head, const HeadWanted& wanted) {
  const auto row_bytes = [](const Projection& each) { return each.hidden.shape()[1] * size_of(each.hidden.dtype()); };
  const std::int64_t packed = row_bytes(head.student) + (head.teacher ? row_bytes(*head.teacher) : 0);
  const bool is_listed = head.tokens.listed().has_value();
  const bool has_sum = wanted.hidden && (is_listed || head.dtype != head.accumulator);
  const bool has_copy = (wanted.hidden || wanted.weight) && head.dtype != head.accumulator;
  return (is_listed ? packed : 0) + (has_sum ? head.student.hidden.shape()[1] * size_of(head.accumulator) : 0) +
         (has_copy ? row_bytes(head.student) : 0);
}

}  // namespace sumexp
