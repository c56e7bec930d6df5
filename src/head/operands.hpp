#pragma once

#include "head/kept_tokens.hpp"
#include "head/projection.hpp"
#include "sumexp/linear_head.hpp"

namespace sumexp {

// Of the matrix products.
DType product_dtype(const LinearHead& head);

// Checks the head's own operands, and returns a description of all its logits. Errors put `prefix` before their names.
View check_head(const LinearHead& head, const std::string& prefix = "");

// Whether the bias asks for a more precise gradient than a sum of the products' dtype gives.
bool has_wide_bias(const LinearHead& head);

// The head's shard, or else the whole vocabulary with nothing to gather.
HeadShard shard_of(const LinearHead& head);

// A checked head as matrices, and that of any teacher.
struct HeadOperands {
  HeadOperands(const LinearHead& given, const KeptTokens& tokens, const Context& context,
               const LinearHead* teacher = nullptr);

  const LinearHead& given;
  const KeptTokens& tokens;
  const Context& context;
  DType dtype;
  DType accumulator;  // and of the logits
  HeadShard shard;
  Projection student;
  std::optional<Projection> teacher;
  bool can_fuse = false;  // the device has the fused matmul, and the matrices suit it; the same for every shard
};

}  // namespace sumexp
