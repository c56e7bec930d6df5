#include "scores/class_call.hpp"

#include "core/checks.hpp"

namespace sumexp {

void ClassCall::read_logits(const View& logits, const std::optional<Shard>& shard) {
  check_floating(logits, "logits");
  const std::int64_t width = shape()[single_axis("the class dimension")];
  read_places(kScores, logits, "logits");
  settings().classes = width;
  if (!shard) return;
  fix_accumulator(accumulator());  // the holders exchange states in the dtype that the logits give
  if (shard->first_class < 0 || shard->classes < width || shard->first_class > shard->classes - width) {
    fail(ErrorKind::value, "a shard of ", width, " classes from ", shard->first_class, " does not lie within ",
         shard->classes);
  }
  settings().first_class = shard->first_class;
  settings().classes = shard->classes;
}

void ClassCall::read_targets(const View& target) {
  check_targets(*this, target, row_shape());
  read_rows(kTarget, target, "target");
}

void ClassCall::read_shard_states(const std::optional<Shard>& shard) {
  if (shard) read_states(states_of(*shard));
}

void ClassCall::read_upstream(Slot slot, const View& grad) {
  check_floating(grad, "grad");
  read_rows(slot, grad, "grad");
}

const View& states_of(const Shard& shard) {
  if (!shard.states) fail(ErrorKind::value, "a shard needs the states of all shards");
  return *shard.states;
}

}  // namespace sumexp
