#pragma once

#include <optional>

#include "sumexp/softmax.hpp"

namespace sumexp {

// The tokens that a head multiplies: all but the ignored ones. Their number comes from the device, so a GPU call waits
// for it. Where it cannot, or too little is at stake, ignored tokens keep their places, as rows of zeros.
class KeptTokens {
 public:
  // All tokens of these hidden states, or those that an earlier call has `listed`.
  KeptTokens(const View& hidden, const Context& context, std::optional<Tensor> listed = {});

  // Keeps those with any mark that is not `ignored`. Each token costs `work` multiply-adds.
  void keep_marked(const View& marks, std::int64_t ignored, std::int64_t work);

  [[nodiscard]] const Context& context() const { return context_; }
  [[nodiscard]] const Dims& shape() const { return shape_; }
  [[nodiscard]] std::int64_t count() const { return listed_ ? listed_->size() : shape_.product(); }
  // How many are not ignored: a number, or a float64 scalar on the device.
  [[nodiscard]] Numbers counted() const;
  // The kept tokens' indices, with -1 for one that only keeps its place. None if all are kept.
  [[nodiscard]] const std::optional<Tensor>& listed() const { return listed_; }
  [[nodiscard]] bool is_packed() const { return count() < shape_.product(); }

  // The kept tokens' part of an input that broadcasts to the tokens' shape, and then any `further` sizes. The tokens
  // become one dimension, but a 0-d input stays so.
  [[nodiscard]] Tensor take(const View& input, const Dims& further = {}) const;
  // The same for the marks, which always get a dimension of tokens.
  [[nodiscard]] Tensor take_marks(const View& marks) const;
  // Some of the kept tokens' rows of a matrix that has one for every token, and the reverse, if any are listed.
  // Each row must then be dense.
  [[nodiscard]] Tensor with_dense_rows(const Tensor& matrix) const;
  [[nodiscard]] Tensor take_rows(const View& matrix, const Slice& rows) const;
  void put_rows(const View& values, const Slice& rows, const View& matrix) const;

  // Where to write the kept tokens' part of a dense result, which `spread` then completes with zeros for the others.
  [[nodiscard]] Tensor part_of(const View& result) const;
  void spread(const View& part, const View& result) const;

 private:
  [[nodiscard]] View flattened(const View& dense) const;

  Dims shape_;
  Device device_;
  const Context& context_;
  std::optional<Tensor> listed_;
};

}  // namespace sumexp
