#include "core/layout.hpp"
#include "head/plan/tile_schedule.hpp"
#include "head/route.hpp"
#include "head/sm90/logit_pairs.hpp"
#include "sumexp/storage.hpp"

namespace sumexp {
namespace {

class PairRoute : public Route {
 public:
  using Route::Route;

  std::optional<LogitGradient> take(const TokenBlock& block, const Slice& classes) override {
    const std::int64_t width = length_of(classes);
    for_each_stretch(block, width, [&](const TokenBlock& stretch, const Slice& in_block) {
      std::optional<gpu::LogitPairs> pairs;
      if (tasks_.bytes.held > 0) {
        const Dims of_peaks{stretch.size(), ceil_div<std::int64_t>(width, plan::kTileClasses), 2};
        const Tensor peaks =
            tasks_.has_logits ? saved_.reference.value() : empty(of_peaks, DType::float32, device(), head_.context);
        if (tasks_.keeps_logits) saved_.reference = peaks;
        pairs = {held(block.size(), width, DType::float16).slice(0, in_block),
                 passing(stretch.size(), width, DType::float16), peaks};
      }
      take_stretch(
          stretch, classes, pairs,
          tasks_.gradient ? std::optional(held(block.size(), width, head_.dtype).slice(0, in_block)) : std::nullopt);
    });
    if (!tasks_.gradient) return std::nullopt;
    LogitGradient gradient{held(block.size(), width, head_.dtype)};
    add_to_bias(gradient, classes);
    return gradient;
  }

 private:
  void take_stretch(const TokenBlock& stretch, const Slice& classes, const std::optional<gpu::LogitPairs>& pairs,
                    const std::optional<View>& gradient) const {
    const Context& context = head_.context;
    HeadChunk chunk = chunk_without_logits(stretch.rows, DType::float32, device(), shard_from(classes));
    const RowCall call = loss_.row_call(chunk);
    const RowProblem& rows = call.task().problem;
    const bool has_classes = length_of(classes) > 0;  // a shard without any still joins the exchange of states

    std::optional<View> parts;
    if (has_classes && !tasks_.has_logits) {
      const gpu::FusedLogits student(stretch.hidden, head_.student, classes, rows);
      const gpu::FusedLogits teacher(stretch.teacher_hidden.value(), head_.teacher.value(), classes, rows);
      parts = rows.settings.gradient_of_first ? gpu::fold_divergence(teacher, student, pairs, context)
                                              : gpu::fold_divergence(student, teacher, pairs, context);
    }
    std::optional<View> states = known_states(stretch.rows);
    if (!states) {
      states = whole_states(call.as(RowOp::kl_divergence), parts, head_.shard.gather);
      if (rows.op == RowOp::jensen_shannon) {
        states = whole_states(call, gpu::fold_mixture(rows, pairs.value(), *states, context), head_.shard.gather);
      }
      keep_states(*states, stretch.rows);
    }
    if (gradient && has_classes) gpu::emit_from_pairs(rows, pairs.value(), *states, *gradient, context);
    chunk.shard.value().states = states->unsqueeze(0);
    if (tasks_.values) loss_.finish(chunk, true, {});
  }
};

}  // namespace

std::unique_ptr<Route> pair_route(const HeadOperands& head, const HeadLoss& loss, HeadSaved& saved) {
  return std::make_unique<PairRoute>(head, loss, saved);
}

}  // namespace sumexp
