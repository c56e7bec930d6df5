#include "head/route.hpp"
#include "tensor/map_call.hpp"
#include "tensor/matmul_call.hpp"

namespace sumexp {
namespace {

class LibraryRoute : public Route {
 public:
  using Route::Route;

  std::optional<LogitGradient> take(const TokenBlock& block, const Slice& classes) override {
    const std::int64_t width = length_of(classes);
    const DType wide = head_.accumulator;
    const bool is_in_place = tasks_.bytes.held == size_of(wide);
    const View rows = held(block.size(), width, is_in_place ? wide : head_.dtype);
    for_each_stretch(block, width, [&](const TokenBlock& stretch, const Slice& in_block) {
      HeadChunk chunk{
          is_in_place ? rows.slice(0, in_block) : passing(stretch.size(), width, wide), {}, stretch.rows, {}};
      compute(head_.student, stretch.hidden, classes, chunk.logits);
      if (head_.teacher) {
        chunk.teacher_logits = passing(stretch.size(), width, wide, is_in_place ? 0 : 1);
        compute(*head_.teacher, stretch.teacher_hidden.value(), classes, *chunk.teacher_logits);
      }
      finish(chunk, classes, rows.slice(0, in_block));
    });
    return tasks_.gradient ? std::optional(LogitGradient{rows}) : std::nullopt;
  }

 private:
  void compute(const Projection& projection, const View& hidden, const Slice& classes, const View& logits) const {
    if (tasks_.has_logits) return;
    if (projection.bias) copy_elements(projection.bias->slice(0, classes), logits, head_.context);
    for_tail_and_body(logits, [&](const Slice& part) {
      multiply_matrices(hidden, projection.weight.slice(0, classes).slice(0, part).transpose(), logits.slice(1, part),
                        head_.context, {.accumulates = projection.bias.has_value()});
    });
  }

  void finish(HeadChunk& chunk, const Slice& classes, const View& gradient) const {
    std::optional<View> states = known_states(chunk.rows);
    if (states || head_.shard.gather || tasks_.keeps_states) {
      chunk.shard = shard_from(classes);
      if (!states) keep_states(states.emplace(loss_.states(chunk)), chunk.rows);
      chunk.shard->states = states->unsqueeze(0);
    }
    if (!tasks_.gradient) return loss_.finish(chunk, tasks_.values, {});
    const View& first_written = tasks_.bias && has_wide_bias(head_.given) ? chunk.logits : gradient;
    loss_.finish(chunk, tasks_.values, first_written);
    add_to_bias({first_written}, classes);
    if (first_written.data() != gradient.data()) copy_elements(first_written, gradient, head_.context);
  }
};

}  // namespace

std::unique_ptr<Route> library_route(const HeadOperands& head, const HeadLoss& loss, HeadSaved& saved) {
  return std::make_unique<LibraryRoute>(head, loss, saved);
}

}  // namespace sumexp
