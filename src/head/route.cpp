#include "head/route.hpp"

#include "sumexp/elementwise.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"
#include "tensor/matmul_call.hpp"

namespace sumexp {

void Route::start(const ChunkTasks& tasks, const View& buffer) {
  tasks_ = tasks;
  buffer_ = buffer;
  has_states_ = saved_.states.has_value();
}

View Route::in_buffer(std::int64_t offset, std::int64_t rows, std::int64_t classes, DType dtype) const {
  return {static_cast<std::byte*>(buffer_.value().data()) + offset,
          dtype,
          {rows, classes},
          {plan::pitch_of(classes), 1},
          buffer_.value().device()};
}

View Route::held(std::int64_t rows, std::int64_t classes, DType dtype) const {
  return in_buffer(0, rows, classes, dtype);
}

View Route::passing(std::int64_t rows, std::int64_t classes, DType dtype, int others) const {
  const std::int64_t bytes = rows * plan::pitch_of(classes) * size_of(dtype);
  return in_buffer(buffer_.value().size() - (others + 1) * bytes, rows, classes, dtype);
}

void Route::for_each_stretch(const TokenBlock& block, std::int64_t classes,
                             const std::function<void(const TokenBlock&, const Slice&)>& visitor) const {
  // Shards that exchange states must all take the same rows at once.
  const std::int64_t planned = has_states_ ? classes : head_.shard.most_classes;
  const std::int64_t start = block.rows.start.value();
  for (std::int64_t first = 0; first < block.size();) {
    const std::int64_t free_bytes = buffer_.value().size() - first * plan::pitch_of(planned) * tasks_.bytes.held;
    const std::int64_t end = first + plan::rows_at_once(block.size() - first, planned, tasks_.bytes, free_bytes);
    TokenBlock stretch{{start + first, start + end}, block.hidden.slice(0, {first, end}), {}};
    if (block.teacher_hidden) stretch.teacher_hidden = block.teacher_hidden->slice(0, {first, end});
    visitor(stretch, {first, end});
    first = end;
  }
}

Shard Route::shard_from(const Slice& classes) const {
  return {head_.shard.first_class + classes.start.value(), head_.shard.classes};
}

std::optional<View> Route::known_states(const Slice& rows) const {
  return has_states_ ? std::optional<View>(saved_.states.value().slice(0, rows)) : std::nullopt;
}

void Route::keep_states(const View& states, const Slice& rows) const {
  if (!tasks_.keeps_states) return;
  if (!saved_.states) {
    saved_.states = empty({head_.tokens.count(), states.shape()[1]}, states.dtype(), states.device(), head_.context);
  }
  copy_elements(states, saved_.states->slice(0, rows), head_.context);
}

void Route::add_to_bias(const LogitGradient& gradient, const Slice& classes) const {
  if (!tasks_.bias) return;
  const View total = tasks_.bias->slice(0, classes);
  const Context& context = head_.context;
  if (gradient.factors) {
    const Tensor factors = astype(gradient.factors->unsqueeze(0), gradient.values.dtype(), context);
    return for_tail_and_body(gradient.values, [&](const Slice& part) {
      multiply_matrices(factors, gradient.values.slice(1, part), total.slice(0, part).unsqueeze(0), context,
                        {.accumulates = true});
    });
  }
  const Tensor share = empty(total.shape(), total.dtype(), total.device(), context);
  sum_rows(gradient.values, 0, share, context);
  add(total, share, total, context);
}

}  // namespace sumexp
