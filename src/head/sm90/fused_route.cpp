#include "head/plan/tile_schedule.hpp"
#include "head/route.hpp"
#include "head/sm90/fused_matmul.hpp"

namespace sumexp {
namespace {

class FusedRoute : public Route {
 public:
  using Route::Route;

  std::optional<LogitGradient> take(const TokenBlock& block, const Slice& classes) override {
    const Context& context = head_.context;
    const HeadLoss::RowOps row_ops = loss_.row_ops().value();
    HeadChunk chunk = chunk_without_logits(block.rows, DType::float32, device(), shard_from(classes));
    const RowCall call = loss_.row_call(chunk);
    const gpu::FusedLogits logits(block.hidden, head_.student, classes, call.task().problem);
    // A shard may have no classes, and still joins the exchange of states.
    const bool has_classes = logits.weight.shape()[0] > 0;
    const bool has_rows = tasks_.gradient || tasks_.keeps_logits;
    const View rows = held(has_rows ? block.size() : 0, logits.weight.shape()[0], head_.dtype);

    std::optional<View> states = known_states(block.rows);
    std::optional<gpu::Exponentials> exponentials;
    if (tasks_.has_logits) exponentials = {rows, saved_.reference.value()};
    if (!states) {
      if (has_rows) exponentials = {rows, reference_for(block, call)};
      std::optional<View> parts;
      if (has_classes) parts = gpu::fold_logits(logits, row_ops.fold, exponentials, context);
      states = whole_states(call.as(row_ops.fold), parts, head_.shard.gather);
      keep_states(*states, block.rows);
    }
    chunk.shard.value().states = states->unsqueeze(0);
    if (tasks_.values) loss_.finish(chunk, true, {});
    if (!tasks_.gradient) return std::nullopt;

    LogitGradient gradient{rows};
    if (!has_classes) return gradient;
    if (exponentials) {
      gradient.factors = gpu::factor_gradient(logits, *exponentials, *states, context);
    } else {
      gpu::emit_gradient(logits, row_ops.emit, *states, rows, context);
    }
    add_to_bias(gradient, classes);
    return gradient;
  }

 private:
  // The state of the first tile of classes. A row's peak is seldom so far above that tile's that bfloat16 overflows.
  [[nodiscard]] Tensor reference_for(const TokenBlock& block, const RowCall& call) const {
    const Context& context = head_.context;
    const gpu::FusedLogits first(block.hidden, head_.student, {0, plan::kTileClasses}, call.task().problem);
    Tensor reference = first.weight.size() > 0 ? gpu::fold_logits(first, RowOp::cross_entropy, {}, context).select(0, 0)
                                               : whole_states(call.as(RowOp::cross_entropy), {}, {});
    if (tasks_.keeps_logits) saved_.reference = reference;
    return reference;
  }
};

}  // namespace

std::unique_ptr<Route> fused_route(const HeadOperands& head, const HeadLoss& loss, HeadSaved& saved) {
  return std::make_unique<FusedRoute>(head, loss, saved);
}

}  // namespace sumexp
