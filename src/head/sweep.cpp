#include "head/sweep.hpp"

#include "core/buffer.hpp"
#include "core/explain.hpp"
#include "head/pass.hpp"
#include "head/sm90/fused_matmul.hpp"
#include "sumexp/storage.hpp"

namespace sumexp {
namespace {

bool is_half(DType dtype) { return size_of(dtype) == 2; }

std::int64_t early_bytes(const LinearHead& head, const HeadWanted& wanted) {
  if (product_dtype(head) != DType::float16) return 0;
  const std::int64_t of_hidden = wanted.hidden && is_half(head.hidden.dtype()) ? head.hidden.size() : 0;
  const std::int64_t classes = wanted.weight && is_half(head.weight.dtype()) ? shard_of(head).most_classes : 0;
  return (of_hidden + classes * head.weight.shape()[1]) * size_of(DType::float32);
}

// The passes of one sweep.
class Passes {
 public:
  Passes(Sweep& sweep, const HeadOperands& head, const HeadLoss& loss)
      : sweep_(sweep), saved_(sweep.saved), head_(head), loss_(loss) {}

  void take_values() {
    const HeadWanted& expected = sweep_.expected;
    const bool is_fused = fuses(expected, false);
    const plan::HeadProblem later = problem(expected, is_fused);
    if (needs_matmul(expected) && later.tokens > 0 && plan::fits_whole(later)) {
      plan::HeadPass pass = plan::whole_pass(later);
      pass.takes_hidden = pass.takes_weight = false;
      explain({pass, {}}, is_fused, ", keeping the logits");
      saved_.logits = empty({pass.buffer_bytes}, DType::uint8, device(), head_.context);
      return run(pass, is_fused, {.values = true, .keeps_states = true, .keeps_logits = true});
    }
    const plan::HeadPlan plan = plan::plan_head(problem({}, fuses({}, false)));
    explain(plan, fuses({}, false));
    run(plan.by_rows.value(), fuses({}, false),
        {.values = sweep_.with_values, .keeps_states = sweep_.keeps_states || needs_matmul(expected)});
  }

  void take_gradients(const HeadGradients& sums) {
    sums_ = sums;
    const HeadWanted& wanted = sweep_.wanted;
    if (saved_.logits) {
      const bool is_fused = saved_.reference.has_value();
      const plan::HeadPass pass = plan::whole_pass(problem(wanted, is_fused));
      if (!saved_.states || saved_.logits->size() != pass.buffer_bytes) {
        fail(ErrorKind::value, "the saved logits are not those of this head");
      }
      // Exponentials serve only the gradient that they are proportional to. Any other takes their place.
      const bool has_logits = !is_fused || fuses(wanted, false);
      return run(pass, is_fused, {.gradient = true, .has_logits = has_logits, .bias = sums.bias});
    }

    const bool is_fused = fuses(wanted, saved_.states.has_value());
    const plan::HeadPlan plan = plan::plan_head(problem(wanted, is_fused));
    if (plan.by_classes && !saved_.states && !plan.by_rows.value().takes_hidden) {
      sweep_.keeps_states = true;
      take_values();
      if (head_.context.explanation != nullptr) return explain({{}, plan.by_classes}, fuses(wanted, true));
      sweep_.with_values = false;
      return take_gradients(sums);
    }
    explain(plan, is_fused);
    ChunkTasks tasks{.values = sweep_.with_values,
                     .gradient = true,
                     .keeps_states = sweep_.keeps_states || plan.by_classes,
                     .bias = sums.bias};
    for (const auto& pass : {plan.by_rows, plan.by_classes}) {
      if (pass) run(*pass, is_fused, std::exchange(tasks, {.gradient = true}));
    }
  }

 private:
  [[nodiscard]] Device device() const { return head_.student.hidden.device(); }

  // The fused matmul gives a gradient from the states, or with them if that is proportional to the exponentials. Only
  // bfloat16 has the range for those.
  [[nodiscard]] bool fuses(const HeadWanted& wanted, bool has_states) const {
    const std::optional<HeadLoss::RowOps> row_ops = loss_.row_ops();
    if (!head_.can_fuse || !row_ops || (wanted.bias && has_wide_bias(head_.given))) return false;
    const bool is_proportional = row_ops->emit == RowOp::cross_entropy && head_.dtype == DType::bfloat16;
    return !needs_matmul(wanted) || has_states || is_proportional || head_.teacher;
  }

  [[nodiscard]] plan::ChunkBytes chunk_bytes(const HeadWanted& wanted, bool is_fused) const {
    const bool has_gradient = needs_matmul(wanted);
    const std::int64_t of_block = block_bytes(head_, wanted);
    if (!is_fused) {
      const int logit = size_of(head_.accumulator);
      const int held = has_gradient ? size_of(head_.dtype) : logit;
      return {held, (held == logit ? 0 : logit) + (head_.teacher ? logit : 0), of_block};
    }
    // The states of a row's parts take at most a byte for 64 classes, and the peaks of pairs one for 48.
    const std::int64_t classes = head_.shard.most_classes;
    if (!head_.teacher) return {has_gradient ? 2 : 0, 0, of_block + classes / 64};
    const int plane = has_gradient || loss_.row_ops().value().emit == RowOp::jensen_shannon ? 2 : 0;
    return {plane, plane, of_block + classes / 24};
  }

  [[nodiscard]] plan::HeadProblem problem(const HeadWanted& wanted, bool is_fused) const {
    const LinearHead& given = head_.given;
    return {head_.tokens.count(),
            head_.shard.most_classes,
            given.weight.shape()[1],
            chunk_bytes(wanted, is_fused),
            given.workspace_bytes - (is_early_ ? early_bytes(given, sweep_.wanted) : 0),
            wanted.hidden,
            wanted.weight,
            sums_.weight && is_half(sums_.weight->dtype()),
            saved_.states.has_value()};
  }

  void explain(const plan::HeadPlan& plan, bool is_fused, const char* more = "") const {
    explains(head_.context, "linear head on ", device(), is_fused ? ", fused: " : ": ", plan, more);
  }

  void run(const plan::HeadPass& pass, bool is_fused, ChunkTasks tasks) {
    tasks.bytes = pass.bytes;
    std::unique_ptr<Route> route;
    if constexpr (gpu::kHasFusedMatmul) {
      if (is_fused) route = (head_.teacher ? pair_route : fused_route)(head_, loss_, saved_);
    }
    if (!is_fused) route = library_route(head_, loss_, saved_);
    route->start(tasks,
                 saved_.logits ? *saved_.logits : empty({pass.buffer_bytes}, DType::uint8, device(), head_.context));
    run_pass(head_, *route, pass, sums_);
  }

  Sweep& sweep_;
  HeadSaved& saved_;
  const HeadOperands& head_;
  const HeadLoss& loss_;
  const bool is_early_ = sweep_.with_values;
  HeadGradients sums_;
};

}  // namespace

bool can_take_early(const LinearHead& head, const HeadWanted& wanted) {
  return early_bytes(head, wanted) <= head.workspace_bytes / 2;
}

DType sum_dtype(const LinearHead& head, const View& operand, bool is_early) {
  const DType dtype = product_dtype(head);
  return operand.dtype() == dtype && !(is_early && dtype == DType::float16) ? dtype : accumulator_for(dtype);
}

HeadGradients Sweep::run(const HeadOperands& head, const HeadLoss& loss, const Context& for_results) {
  Passes passes(*this, head, loss);
  HeadGradients gradients;
  if (needs_matmul(wanted)) {
    const LinearHead& given = head.given;
    const auto sum_for = [&](const View& operand) {
      return empty(operand.shape(), sum_dtype(given, operand, with_values), operand.device(), for_results);
    };
    if (wanted.hidden) gradients.hidden = sum_for(given.hidden);
    if (wanted.weight) gradients.weight = sum_for(given.weight);
    if (wanted.bias)
      gradients.bias = zeros({given.weight.shape()[0]}, head.accumulator, given.weight.device(), for_results);
    HeadGradients sums = gradients;
    if (wanted.hidden) sums.hidden = reshape(*gradients.hidden, head.student.hidden.shape());
    passes.take_gradients(sums);
  } else if (!saved.states) {
    passes.take_values();
  }
  if (saved.states) saved.tokens = head.tokens.listed();
  return gradients;
}

}  // namespace sumexp
