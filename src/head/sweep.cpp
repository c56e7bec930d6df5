#include "head/sweep.hpp"

#include "core/buffer.hpp"
#include "core/explain.hpp"
#include "sumexp/storage.hpp"

namespace sumexp {
namespace {

bool is_half(DType dtype) { return size_of(dtype) == 2; }

std::int64_t early_bytes(const HeadOperands& head, const HeadWanted& wanted) {
  if (head.dtype != DType::float16) return 0;
  const std::int64_t rows = (wanted.hidden && is_half(head.given.hidden.dtype()) ? head.tokens() : 0) +
                            (wanted.weight && is_half(head.given.weight.dtype()) ? head.shard.most_classes : 0);
  return rows * head.hidden.shape()[1] * size_of(DType::float32);
}

}  // namespace

bool can_take_early(const HeadOperands& head, const HeadWanted& wanted) {
  return early_bytes(head, wanted) <= head.given.workspace_bytes / 2;
}

DType sum_dtype(const LinearHead& head, const View& operand, bool is_early) {
  const DType dtype = product_dtype(head);
  return operand.dtype() == dtype && !(is_early && dtype == DType::float16) ? dtype : accumulator_for(dtype);
}

HeadGradients Sweep::run(const HeadOperands& head, const HeadLoss& loss, const Context& for_results) {
  const DType of_hidden = sum_dtype(head.given, head.given.hidden, with_values);
  const DType of_weight = sum_dtype(head.given, head.given.weight, with_values);
  HeadGradients gradients;
  HeadSums sums;
  const Device device = head.hidden.device();
  if (wanted.hidden) gradients.hidden = empty(head.given.hidden.shape(), of_hidden, device, for_results);
  if (wanted.hidden) sums.hidden = reshape(*gradients.hidden, head.hidden.shape());
  if (wanted.weight) sums.weight = gradients.weight = empty(head.weight.shape(), of_weight, device, for_results);
  if (wanted.bias)
    sums.bias = gradients.bias = zeros({head.weight.shape()[0]}, head.accumulator(), device, for_results);

  const plan::HeadPlan plan =
      plan::plan_head({head.tokens(),
                       head.shard.most_classes,
                       head.hidden.shape()[1],
                       size_of(head.dtype) + (head.logit_dtype != head.dtype ? size_of(head.logit_dtype) : 0),
                       head.given.workspace_bytes - (with_values ? early_bytes(head, wanted) : 0),
                       {wanted.hidden, is_half(of_hidden)},
                       {wanted.weight, is_half(of_weight)},
                       states.all.has_value()});
  explains(head.context, "linear head on ", device, ": ", plan);
  states.are_kept = states.are_kept || plan.by_classes;
  if (plan.by_tokens) run_pass(head, loss, *plan.by_tokens, true, sums, states, with_values);
  if (plan.by_tokens) sums.bias.reset();
  if (plan.by_classes) run_pass(head, loss, *plan.by_classes, false, sums, states, false);
  return gradients;
}

}  // namespace sumexp
