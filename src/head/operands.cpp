#include "head/operands.hpp"

#include "core/buffer.hpp"
#include "core/checks.hpp"
#include "core/description.hpp"
#include "core/fail.hpp"
#include "sumexp/elementwise.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

DType logit_dtype_of(const LinearHead& head) {
  return head.bias && !head.dtype ? promote(product_dtype(head), head.bias->dtype()) : product_dtype(head);
}

Tensor as_matrix(const View& view, const Dims& shape, DType dtype, const Context& context) {
  if (view.dtype() == dtype) return reshape({view, nullptr}, shape, context);
  return reshape(dense_copy(view, View::c_strides(view.shape()), dtype, context), shape);
}

}  // namespace

DType product_dtype(const LinearHead& head) {
  if (head.dtype) return *head.dtype;
  if (head.bias && head.bias->dtype() == DType::float64) return DType::float64;
  return promote(head.hidden.dtype(), head.weight.dtype());
}

View check_head(const LinearHead& head) {
  const auto& [hidden, weight, bias, dtype, workspace_bytes, shard] = head;
  check_floating(hidden, "hidden");
  check_floating(weight, "weight");
  check_device(weight, hidden.device(), "weight");
  if (hidden.rank() == 0 || weight.rank() != 2 || weight.shape()[1] != hidden.shape()[hidden.rank() - 1]) {
    fail(ErrorKind::value, "hidden of shape ", hidden.shape(),
         " needs a weight of shape (classes, its last size), not ", weight.shape());
  }
  if (bias) {
    check_floating(*bias, "bias");
    check_device(*bias, hidden.device(), "bias");
    check_same_shape(*bias, {weight.shape()[0]}, "bias");
  }
  if (dtype && !is_floating(*dtype)) fail(ErrorKind::type, "dtype must be floating point, not ", *dtype);
  if (workspace_bytes <= 0) fail(ErrorKind::value, "workspace_bytes must be positive, not ", workspace_bytes);
  if (shard && (!shard->gather || shard->most_classes < weight.shape()[0])) {
    fail(ErrorKind::value, "a shard needs a gather function, and most_classes of at least ", weight.shape()[0]);
  }
  Dims shape = hidden.shape();
  shape[hidden.rank() - 1] = weight.shape()[0];
  return description(logit_dtype_of(head), shape, View::c_strides(shape), hidden.device());
}

HeadOperands::HeadOperands(const LinearHead& given, const Context& context)
    : given(given),
      context(context),
      dtype(product_dtype(given)),
      logit_dtype(logit_dtype_of(given)),
      token_shape(std::span(given.hidden.shape().begin(), given.hidden.rank() - 1)),
      hidden(as_matrix(given.hidden, {token_shape.product(), given.weight.shape()[1]}, dtype, context)),
      weight(as_matrix(given.weight, given.weight.shape(), dtype, context)),
      shard(given.shard.value_or(HeadShard{0, weight.shape()[0], weight.shape()[0], {}})) {}

DType HeadOperands::accumulator() const { return accumulator_for(dtype); }

Tensor HeadOperands::flat(const View& view, const Dims& further) const {
  if (view.rank() == 0) return {view, nullptr};
  Dims whole = token_shape;
  Dims flattened{tokens()};
  for (const std::int64_t size : further) whole.push_back(size), flattened.push_back(size);
  return reshape({view.broadcast_to(whole), nullptr}, flattened, context);
}

}  // namespace sumexp
