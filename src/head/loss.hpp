#pragma once

#include <optional>

#include "rows/row_call.hpp"
#include "rows/whole_states.hpp"
#include "sumexp/linear_head.hpp"

namespace sumexp {

inline std::int64_t length_of(const Slice& part) { return part.stop.value() - part.start.value(); }

// The logits of some of the kept tokens, for some or all classes. Where they are not stored, they have no classes.
struct HeadChunk {
  View logits;
  std::optional<View> teacher_logits;
  Slice rows;
  std::optional<Shard> shard;  // with the states of whole rows; none if the loss is to find them as it goes
};

HeadChunk chunk_without_logits(const Slice& rows, DType dtype, Device device, const Shard& shard);

// What a head takes from its logits.
class HeadLoss {
 public:
  virtual ~HeadLoss() = default;
  [[nodiscard]] virtual std::int64_t state_fields() const = 0;
  // Of whole rows. The chunk has all of this shard's classes.
  [[nodiscard]] virtual Tensor states(const HeadChunk& chunk) const = 0;
  // Takes the chunk's values if asked, and writes any gradient, which may replace the logits.
  virtual void finish(const HeadChunk& chunk, bool with_values, const std::optional<View>& gradient) const = 0;

  // The row operations whose fold gives those states, and whose emit that gradient, if there are such.
  struct RowOps {
    RowOp fold;
    RowOp emit;
  };
  [[nodiscard]] virtual std::optional<RowOps> row_ops() const = 0;
  // For them: the chunk's settings, and what each token has, its upstream gradient too.
  [[nodiscard]] virtual RowCall row_call(const HeadChunk& chunk) const = 0;

  // For each kept token, from all their states.
  [[nodiscard]] virtual Tensor temperature_gradient(const View& states) = 0;

  // Each has a row for each kept token. An upstream gradient may be 0-d.
  std::optional<Tensor> values;
  std::optional<Tensor> upstream;
  std::optional<Tensor> entropy;
  std::optional<Tensor> entropy_upstream;

 protected:
  static View part(const View& per_token, const HeadChunk& chunk) {
    return per_token.rank() == 0 ? per_token : per_token.slice(0, chunk.rows);
  }
};

}  // namespace sumexp
