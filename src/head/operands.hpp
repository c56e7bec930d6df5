#pragma once

#include "sumexp/linear_head.hpp"

namespace sumexp {

// Of the matrix products.
DType product_dtype(const LinearHead& head);

// Checks the head's own operands, and returns a description of all its logits.
View check_head(const LinearHead& head);

// A checked head as two matrices.
struct HeadOperands {
  HeadOperands(const LinearHead& given, const Context& context);

  [[nodiscard]] DType accumulator() const;
  [[nodiscard]] std::int64_t tokens() const { return hidden.shape()[0]; }
  // An input that broadcasts to the tokens' shape, and then any `further` sizes, with the tokens as one dimension.
  // A 0-d one stays so.
  [[nodiscard]] Tensor flat(const View& view, const Dims& further = {}) const;

  const LinearHead& given;
  const Context& context;
  DType dtype;
  DType logit_dtype;  // float32 where halves could not hold the bias; their gradient is then narrowed for its products
  Dims token_shape;
  Tensor hidden;  // (tokens, width), in `dtype`
  Tensor weight;
  HeadShard shard;  // the whole vocabulary, with nothing to gather, if the head has none
};

}  // namespace sumexp
