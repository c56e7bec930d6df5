#pragma once

#include <cstdint>
#include <optional>

#include "rows/row_call.hpp"
#include "sumexp/losses.hpp"

namespace sumexp {

// A call over rows of logits, one for each class or for a shard of them, with a target for each row.
class ClassCall : public RowCall {
 public:
  // For LossOptions and LogprobOptions.
  template <class Options>
  ClassCall(RowOp op, const View& logits, const Options& options, const Context& context)
      : RowCall(op, logits, options.axis, accumulator_for(logits.dtype()), context),
        logits_(logits),
        shard_(options.shard) {
    settings().ignore_index = options.ignore_index;
    read_logits(options.temperature, options.softcap);
    if (options.mask) read_places(kMask, *options.mask, "mask");
    settings().empty_is_zero = options.mask.has_value();
  }

  [[nodiscard]] DType result_dtype() const { return accumulator_for(logits_.dtype()); }

  // Only for the shard's own state may the other shards' be missing.
  Tensor own_state();
  Tensor merged_state();
  void read_shard_states();

  void read_upstream(Slot slot, const View& grad);
  Tensor write_gradient(const Destination& destination);

 private:
  void read_logits(const Numbers& temperature, const std::optional<double>& softcap);

  const View& logits_;
  const std::optional<Shard>& shard_;
};

}  // namespace sumexp
