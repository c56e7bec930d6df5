#include "head/pass.hpp"

#include <algorithm>
#include <utility>

#include "core/layout.hpp"
#include "rows/row_call.hpp"
#include "sumexp/elementwise.hpp"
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

// Gives the chunk's shard the states of whole rows, or drops it where the loss can find them as it goes.
void find_states(const HeadOperands& head, const HeadLoss& loss, HeadChunk& chunk, RowStates& states) {
  if (!head.shard.gather && !states.are_kept) return chunk.shard.reset();
  const Tensor own = loss.own_state(chunk);
  chunk.shard.value().states = head.shard.gather ? head.shard.gather(own) : own.unsqueeze(0);
  if (!states.are_kept) return;
  if (!states.all) states.all = empty({head.tokens(), own.shape()[1]}, own.dtype(), own.device(), head.context);
  copy_elements(head.shard.gather ? loss.merged_state(chunk) : own, states.all->slice(0, chunk.rows), head.context);
}

void compute_logits(const HeadOperands& head, const View& logits, const Slice& rows, const Slice& classes) {
  if (head.given.bias) copy_elements(head.given.bias->slice(0, classes), logits, head.context);
  for_tail_and_body(logits, [&](const Slice& part) {
    multiply_matrices(head.hidden.slice(0, rows), head.weight.slice(0, classes).slice(0, part).transpose(),
                      logits.slice(1, part), head.context, {.accumulates = head.given.bias.has_value()});
  });
}

void add_gradients(const HeadOperands& head, const View& logits, const View& narrow, const Slice& rows,
                   const Slice& classes, const HeadSums& sums) {
  bool has_hidden_share = classes.start > 0;
  for_tail_and_body(logits, [&](const Slice& part) {
    const View gradient = narrow.slice(1, part);
    if (sums.hidden) {
      multiply_matrices(gradient, head.weight.slice(0, classes).slice(0, part), sums.hidden->slice(0, rows),
                        head.context, {.accumulates = std::exchange(has_hidden_share, true)});
    }
    if (sums.weight) {
      multiply_matrices(gradient.transpose(), head.hidden.slice(0, rows), sums.weight->slice(0, classes).slice(0, part),
                        head.context, {.accumulates = rows.start > 0});
    }
  });
  if (!sums.bias) return;
  const Tensor share = empty({logits.shape()[1]}, head.accumulator(), logits.device(), head.context);
  sum_rows(logits, 0, share, head.context);
  const View total = sums.bias->slice(0, classes);
  add(total, share, total, head.context);
}

}  // namespace

void run_pass(const HeadOperands& head, const HeadLoss& loss, const plan::HeadPass& pass, bool by_tokens, HeadSums sums,
              RowStates& states, bool with_values) {
  const Device device = head.hidden.device();
  std::optional<View>& shared = by_tokens ? sums.weight : sums.hidden;
  if (!pass.sums_shares) shared.reset();
  const std::optional<View> destination = shared;
  std::optional<Tensor> wide;
  if (shared && pass.sums_widely) shared = wide = empty(shared->shape(), DType::float32, device, head.context);
  const bool with_gradient = sums.hidden || sums.weight || sums.bias;

  const std::int64_t classes = head.weight.shape()[0];
  const std::int64_t count = by_tokens ? head.tokens() : classes;
  const std::int64_t length = std::min(pass.length, count);
  const std::int64_t columns = by_tokens ? classes : length;
  const std::int64_t pitch = round_up(columns, columns < plan::kClassAlignment ? 1 : plan::kClassAlignment);
  const Tensor buffer = empty({by_tokens ? length : head.tokens(), pitch}, head.logit_dtype, device, head.context);
  const bool narrows = with_gradient && head.logit_dtype != head.dtype;
  const Tensor narrow_buffer = narrows ? empty(buffer.shape(), head.dtype, device, head.context) : buffer;
  if (head.context.explanation != nullptr) return;

  // Even an empty pass has a chunk, which writes zeros to the sums.
  const bool has_states = states.all.has_value();
  for (std::int64_t first = 0; first < std::max<std::int64_t>(count, 1); first += pass.length) {
    const std::int64_t size = std::min(length, count - first);
    const Slice rows = by_tokens ? Slice{first, first + size} : Slice{0, head.tokens()};
    const Slice own_classes = by_tokens ? Slice{0, classes} : Slice{first, first + size};
    HeadChunk chunk{buffer.restrided(by_tokens ? Dims{size, classes} : Dims{head.tokens(), size}, buffer.strides()),
                    rows, Shard{head.shard.first_class + (by_tokens ? 0 : first), head.shard.classes}};
    compute_logits(head, chunk.logits, rows, own_classes);
    if (has_states) {
      chunk.shard.value().states = states.all.value().slice(0, rows).unsqueeze(0);
    } else {
      find_states(head, loss, chunk, states);
    }
    loss.finish(chunk, with_values, with_gradient);
    const View narrow = narrow_buffer.restrided(chunk.logits.shape(), buffer.strides());
    if (narrows) copy_elements(chunk.logits, narrow, head.context);
    add_gradients(head, chunk.logits, narrow, rows, own_classes, sums);
  }
  if (wide) copy_elements(*wide, destination.value(), head.context);
}

}  // namespace sumexp
