#pragma once

#include <functional>
#include <memory>

#include "head/loss.hpp"
#include "head/operands.hpp"
#include "head/plan/head_plan.hpp"

namespace sumexp {

// Some of the kept tokens.
struct TokenBlock {
  Slice rows;
  Tensor hidden;
  std::optional<Tensor> teacher_hidden;

  [[nodiscard]] std::int64_t size() const { return hidden.shape()[0]; }
};

// The gradient in a chunk's logits: each row of `values`, in the products' dtype, times any factor of that row.
struct LogitGradient {
  View values;
  std::optional<Tensor> factors = {};
};

// What a pass takes from each chunk.
struct ChunkTasks {
  bool values = false;
  bool gradient = false;
  bool keeps_states = false;  // in the saved ones
  bool keeps_logits = false;  // in the buffer, for a later pass that has them
  bool has_logits = false;
  std::optional<View> bias = {};  // the sum that the gradient's rows are added to
  plan::ChunkBytes bytes = {};
};

// A way from the hidden states to the loss's values and the gradient in the logits.
class Route {
 public:
  Route(const HeadOperands& head, const HeadLoss& loss, HeadSaved& saved) : head_(head), loss_(loss), saved_(saved) {}
  Route(Route&&) = delete;
  virtual ~Route() = default;

  // Called before each pass.
  void start(const ChunkTasks& tasks, const View& buffer);
  // Without the saved states, the chunk must have all classes.
  virtual std::optional<LogitGradient> take(const TokenBlock& block, const Slice& classes) = 0;

 protected:
  // Calls `visitor(stretch, its rows in the block)` for as many tokens at a time as have room for their passing bytes.
  void for_each_stretch(const TokenBlock& block, std::int64_t classes,
                        const std::function<void(const TokenBlock&, const Slice&)>& visitor) const;
  // A matrix at the buffer's start, and one at its end, before so many others like it.
  [[nodiscard]] View held(std::int64_t rows, std::int64_t classes, DType dtype) const;
  [[nodiscard]] View passing(std::int64_t rows, std::int64_t classes, DType dtype, int others = 0) const;

  [[nodiscard]] Device device() const { return head_.student.hidden.device(); }
  [[nodiscard]] Shard shard_from(const Slice& classes) const;
  [[nodiscard]] std::optional<View> known_states(const Slice& rows) const;
  void keep_states(const View& states, const Slice& rows) const;
  void add_to_bias(const LogitGradient& gradient, const Slice& classes) const;

  const HeadOperands& head_;
  const HeadLoss& loss_;
  HeadSaved& saved_;
  ChunkTasks tasks_;

 private:
  [[nodiscard]] View in_buffer(std::int64_t offset, std::int64_t rows, std::int64_t classes, DType dtype) const;

  std::optional<View> buffer_;
  bool has_states_ = false;
};

// cuBLAS or BLAS writes the logits of a few rows at a time, in the accumulator's dtype, for the row kernels.
std::unique_ptr<Route> library_route(const HeadOperands& head, const HeadLoss& loss, HeadSaved& saved);

// The loss runs in the matmul's epilogue: one with targets, or one with a teacher. They need `can_fuse`.
std::unique_ptr<Route> fused_route(const HeadOperands& head, const HeadLoss& loss, HeadSaved& saved);
std::unique_ptr<Route> pair_route(const HeadOperands& head, const HeadLoss& loss, HeadSaved& saved);

// cuBLAS is many times slower on a product with an odd size. So this calls `visitor(part)` for the tail of a chunk's
// classes, and then for their aligned body. A sum over both then rounds only a small part twice.
template <class Visitor>
void for_tail_and_body(const View& logits, Visitor&& visitor) {
  const std::int64_t classes = logits.shape()[1];
  const std::int64_t body = logits.device().is_cuda() ? classes / plan::kClassAlignment * plan::kClassAlignment : 0;
  if (body < classes || classes == 0) visitor(Slice{body, classes});
  if (body > 0) visitor(Slice{0, body});
}

}  // namespace sumexp
