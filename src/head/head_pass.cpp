// The half of HeadCall that runs one pass over the logits.
#include <algorithm>
#include <utility>

#include "core/layout.hpp"
#include "head/head_call.hpp"
#include "rows/row_call.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"
#include "tensor/matmul_call.hpp"

namespace sumexp {
namespace {

// cuBLAS is many times slower on a product with an odd size. So this calls `visitor(part)` for the tail of a chunk's
// classes, and then for their aligned body. A sum over both then rounds only a small part twice.
template <class Visitor>
void for_tail_and_body(const View& logits, Visitor&& visitor) {
  const std::int64_t classes = logits.shape()[1];
  const std::int64_t body = logits.device().is_cuda() ? classes / plan::kClassAlignment * plan::kClassAlignment : 0;
  if (body < classes || classes == 0) visitor(Slice{body, classes});
  if (body > 0) visitor(Slice{0, body});
}

}  // namespace

void HeadCall::run_pass(const HeadLoss& loss, const plan::HeadPass& pass, bool by_tokens, Sums sums, bool with_values) {
  const Device device = hidden_.device();
  std::optional<View>& shared = by_tokens ? sums.weight : sums.hidden;
  if (!pass.sums_shares) shared.reset();
  const std::optional<View> destination = shared;
  std::optional<Tensor> wide;
  if (shared && pass.sums_widely) shared = wide = empty(shared->shape(), DType::float32, device, context_);
  const bool with_gradient = sums.hidden || sums.weight || sums.bias;

  const std::int64_t classes = weight_.shape()[0];
  const std::int64_t count = by_tokens ? tokens() : classes;
  const std::int64_t length = std::min(pass.length, count);
  const std::int64_t columns = by_tokens ? classes : length;
  const std::int64_t pitch = round_up(columns, columns < plan::kClassAlignment ? 1 : plan::kClassAlignment);
  const Tensor buffer = empty({by_tokens ? length : tokens(), pitch}, logit_dtype_, device, context_);
  const bool narrows = with_gradient && logit_dtype_ != dtype_;
  const Tensor narrow_buffer = narrows ? empty(buffer.shape(), dtype_, device, context_) : buffer;

  // Even an empty pass has a chunk, which checks the options and writes zeros to the sums.
  for (std::int64_t first = 0; first < std::max<std::int64_t>(count, 1); first += pass.length) {
    const std::int64_t size = std::min(length, count - first);
    const Slice rows = by_tokens ? Slice{first, first + size} : Slice{0, tokens()};
    const Slice own_classes = by_tokens ? Slice{0, classes} : Slice{first, first + size};
    HeadChunk chunk{buffer.restrided(by_tokens ? Dims{size, classes} : Dims{tokens(), size}, buffer.strides()), rows,
                    Shard{shard_.first_class + (by_tokens ? 0 : first), shard_.classes}};
    compute_logits(chunk.logits, rows, own_classes);
    std::optional<Tensor> states;
    find_states(loss, chunk, states);
    loss.finish(chunk, with_values, with_gradient);
    const View narrow = narrow_buffer.restrided(chunk.logits.shape(), buffer.strides());
    if (narrows) copy_elements(chunk.logits, narrow, context_);
    add_gradients(chunk.logits, narrow, rows, own_classes, sums);
  }
  has_states_ = states_.has_value();
  if (wide) copy_elements(*wide, destination.value(), context_);
}

// Gives the chunk's shard the states of whole rows, or drops it where the loss can find them as it goes.
void HeadCall::find_states(const HeadLoss& loss, HeadChunk& chunk, std::optional<Tensor>& held) {
  Shard& shard = chunk.shard.value();
  if (has_states_) {
    shard.states = states_.value().slice(0, chunk.rows).unsqueeze(0);
    return;
  }
  if (!shard_.gather && !keeps_states_) return chunk.shard.reset();
  const Tensor own = loss.own_state(chunk);
  shard.states = held = shard_.gather ? shard_.gather(own) : own.unsqueeze(0);
  if (!keeps_states_) return;
  if (!states_) states_ = empty({tokens(), own.shape()[1]}, own.dtype(), own.device(), context_);
  copy_elements(shard_.gather ? loss.merged_state(chunk) : own, states_->slice(0, chunk.rows), context_);
}

void HeadCall::compute_logits(const View& logits, const Slice& rows, const Slice& classes) const {
  if (head_.bias) copy_elements(head_.bias->slice(0, classes), logits, context_);
  for_tail_and_body(logits, [&](const Slice& part) {
    multiply_matrices(hidden_.slice(0, rows), weight_.slice(0, classes).slice(0, part).transpose(),
                      logits.slice(1, part), context_, {.accumulates = head_.bias.has_value()});
  });
}

void HeadCall::add_gradients(const View& logits, const View& narrow, const Slice& rows, const Slice& classes,
                             const Sums& sums) const {
  bool has_hidden_share = classes.start > 0;
  for_tail_and_body(logits, [&](const Slice& part) {
    const View gradient = narrow.slice(1, part);
    if (sums.hidden) {
      multiply_matrices(gradient, weight_.slice(0, classes).slice(0, part), sums.hidden->slice(0, rows), context_,
                        {.accumulates = std::exchange(has_hidden_share, true)});
    }
    if (sums.weight) {
      multiply_matrices(gradient.transpose(), hidden_.slice(0, rows), sums.weight->slice(0, classes).slice(0, part),
                        context_, {.accumulates = rows.start > 0});
    }
  });
  if (!sums.bias) return;
  RowCall sum(RowOp::sum, logits, 0, accumulator(), context_);
  sum.read_places(kFirst, logits, "logits");
  const Tensor share = sum.write_rows(kResult, accumulator());
  sum.run();
  const View total = sums.bias->slice(0, classes);
  add(total, share, total, context_);
}

}  // namespace sumexp
