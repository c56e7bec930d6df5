#include "rows/class_call.hpp"

#include "core/checks.hpp"
#include "core/fail.hpp"
#include "scores/options.hpp"

namespace sumexp {

void ClassCall::read_logits(const Numbers& temperature, const std::optional<double>& softcap) {
  check_floating(logits_, "logits");
  const std::int64_t width = shape()[single_axis("the class dimension")];
  if (shard_) fix_accumulator();  // the holders exchange states in the dtype that the logits give
  read_places(kScores, logits_, "logits");
  read_scaling(*this, temperature, softcap);
  settings().classes = width;
  if (!shard_) return;
  if (shard_->first_class < 0 || shard_->classes < width || shard_->first_class > shard_->classes - width) {
    fail(ErrorKind::value, "a shard of ", width, " classes from ", shard_->first_class, " does not lie within ",
         shard_->classes);
  }
  settings().first_class = shard_->first_class;
  settings().classes = shard_->classes;
}

Tensor ClassCall::own_state() {
  Tensor state = write_states();
  run();
  return state;
}

Tensor ClassCall::merged_state() {
  if (!shard_) fail(ErrorKind::value, "there are no states to merge without a shard");
  read_shard_states();
  return own_state();
}

void ClassCall::read_shard_states() {
  if (!shard_) return;
  if (!shard_->states) fail(ErrorKind::value, "a shard needs the states of all shards");
  read_states(*shard_->states);
}

void ClassCall::read_upstream(Slot slot, const View& grad) {
  check_floating(grad, "grad");
  read_rows(slot, grad, "grad");
}

Tensor ClassCall::write_gradient(const Destination& destination) {
  if (destination.holds_unit_gradient && !destination.out) fail(ErrorKind::value, "holds_unit_gradient needs out");
  return write_places(destination.out, logits_.dtype());
}

}  // namespace sumexp
