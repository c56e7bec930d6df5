#pragma once

#include <optional>

#include "sumexp/context.hpp"

namespace sumexp {

// NumPy's matmul, for operands that promote to a floating dtype. Halves accumulate in float32. A new result is in C
// order. Broadcast batches are never copied out.
Tensor matmul(const View& a, const View& b, const Context& context = {});
void matmul(const View& a, const View& b, const View& out, const Context& context = {});

struct MatmulWanted {
  bool a = true;
  bool b = true;
};

struct MatmulGradients {
  std::optional<Tensor> a;
  std::optional<Tensor> b;
};

// Each gradient has its operand's shape and dtype, and so is summed over the batches that the operand was broadcast to.
MatmulGradients matmul_backward(const View& grad, const View& a, const View& b, const MatmulWanted& wanted = {},
                                const Context& context = {});

}  // namespace sumexp
