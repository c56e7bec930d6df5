#pragma once

#include <optional>

#include "sumexp/tensor.hpp"

namespace sumexp {

// The logits hidden @ weight.T + bias.
struct Projection {
  Tensor hidden;  // (tokens, width), in the products' dtype
  Tensor weight;
  std::optional<Tensor> bias;  // dense, in the accumulator's dtype
};

}  // namespace sumexp
