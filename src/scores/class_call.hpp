#pragma once

#include <optional>

#include "scores/options.hpp"
#include "table/operation.hpp"

namespace sumexp {

// A call over rows of logits, one for each class or for a shard of them.
class ClassCall : public RowCall {
 public:
  // For LossOptions and LogprobOptions.
  template <class Options>
  ClassCall(RowOp op, const View& logits, const Options& options, const Context& context)
      : RowCall(op, logits, options.axis, accumulator_for(logits.dtype()), context) {
    settings().ignore_index = options.ignore_index;
    read_logits(logits, options.shard);
    read_scaling(*this, options.temperature, options.softcap);
    read_mask(*this, options.mask);
  }

  // Class indices, one a row.
  void read_targets(const View& target);
  // The states of all shards, if the logits are one.
  void read_shard_states(const std::optional<Shard>& shard);
  void read_upstream(Slot slot, const View& grad);

 private:
  void read_logits(const View& logits, const std::optional<Shard>& shard);
};

// Throws if they are missing. Only a shard's own state can be taken without them.
const View& states_of(const Shard& shard);

// A loss's partial state: of its own logits, or merged from the states of all shards. `Loss` is the loss's definition.
template <class Loss, const table::Traits& kOwnTraits>
struct StateOf : Loss {
  static constexpr table::Traits kTraits = kOwnTraits;
  bool merges = false;

  auto check(const Context& context) const {
    if (merges && !this->options.shard) fail(ErrorKind::value, "there are no states to merge without a shard");
    auto call = Loss::check(context, merges);
    call.fix_accumulator(accumulator_for(this->logits.dtype()));
    return call;
  }
  void infer(table::Results& results) const {
    table::ShapeRule rule = table::rows_of(this->logits, this->options.axis, accumulator_for(this->logits.dtype()));
    for (int d = 0; d < rule.rank; ++d) rule.dimensions[d].stride = nullptr;
    results.declare(rule.add({nullptr, nullptr, this->state_fields()}));
  }
  void run(auto& call, table::Results& results) const { this->take_state(call, results[0], merges); }
};

}  // namespace sumexp
