#include "head/operands.hpp"

#include "core/buffer.hpp"
#include "core/checks.hpp"
#include "core/description.hpp"
#include "core/fail.hpp"
#include "head/sm90/fused_matmul.hpp"
#include "runtime/devices.hpp"
#include "sumexp/elementwise.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp {
namespace {

constexpr int kPacketHalves = 8;

Tensor as_matrix(const View& view, DType dtype, const Context& context) {
  const Dims shape{Dims(std::span(view.shape().begin(), view.rank() - 1)).product(), view.shape()[view.rank() - 1]};
  if (view.dtype() == dtype) return reshape({view, nullptr}, shape, context);
  return reshape(dense_copy(view, View::c_strides(view.shape()), dtype, context), shape);
}

Projection projection_of(const LinearHead& head, DType dtype, const KeptTokens& tokens) {
  const Context& context = tokens.context();
  Projection projection{as_matrix(head.hidden, dtype, context), as_matrix(head.weight, dtype, context), {}};
  if (tokens.listed()) projection.hidden = tokens.with_dense_rows(projection.hidden);
  if (head.bias) projection.bias = dense_copy(*head.bias, {1}, accumulator_for(dtype), context);
  return projection;
}

bool has_aligned_rows(const View& matrix) {
  const Dims& strides = matrix.strides();
  return strides[1] == 1 && strides[0] >= matrix.shape()[1] && strides[0] % kPacketHalves == 0 &&
         reinterpret_cast<std::uintptr_t>(matrix.data()) % 16 == 0;
}

// Shards must agree on their chunks, so one whose layout does not suit makes a copy that does.
bool make_fusable(Projection& projection, const HeadShard& shard, const Context& context) {
  const Dims& shape = projection.hidden.shape();
  const bool is_in_range = std::max({shape[0], shape[1], shard.most_classes}) < std::int64_t{1} << 30;
  if (size_of(projection.hidden.dtype()) != 2 || shape[1] == 0 || shape[1] % kPacketHalves != 0 || !is_in_range) {
    return false;
  }
  for (Tensor* matrix : {&projection.hidden, &projection.weight}) {
    if (has_aligned_rows(*matrix)) continue;
    if (!shard.gather) return false;
    *matrix = contiguous(*matrix, context);
  }
  return true;
}

}  // namespace

DType product_dtype(const LinearHead& head) {
  if (head.dtype) return *head.dtype;
  if (head.bias && head.bias->dtype() == DType::float64) return DType::float64;
  return promote(head.hidden.dtype(), head.weight.dtype());
}

View check_head(const LinearHead& head, const std::string& prefix) {
  const auto& [hidden, weight, bias, dtype, workspace_bytes, shard] = head;
  const std::string of_hidden = prefix + "hidden";
  const std::string of_weight = prefix + "weight";
  const std::string of_bias = prefix + "bias";
  check_floating(hidden, of_hidden.c_str());
  check_floating(weight, of_weight.c_str());
  check_device(weight, hidden.device(), of_weight.c_str());
  if (hidden.rank() == 0 || weight.rank() != 2 || weight.shape()[1] != hidden.shape()[hidden.rank() - 1]) {
    fail(ErrorKind::value, of_hidden, " of shape ", hidden.shape(), " needs a ", of_weight,
         " of shape (classes, its last size), not ", weight.shape());
  }
  if (bias) {
    check_floating(*bias, of_bias.c_str());
    check_device(*bias, hidden.device(), of_bias.c_str());
    check_same_shape(*bias, {weight.shape()[0]}, of_bias.c_str());
  }
  if (dtype && !is_floating(*dtype)) fail(ErrorKind::type, "dtype must be floating point, not ", *dtype);
  if (workspace_bytes <= 0) fail(ErrorKind::value, "workspace_bytes must be positive, not ", workspace_bytes);
  if (shard && (!shard->gather || shard->most_classes < weight.shape()[0])) {
    fail(ErrorKind::value, "a shard needs a gather function, and most_classes of at least ", weight.shape()[0]);
  }
  Dims shape = hidden.shape();
  shape[hidden.rank() - 1] = weight.shape()[0];
  return description(accumulator_for(product_dtype(head)), shape, View::c_strides(shape), hidden.device());
}

bool has_wide_bias(const LinearHead& head) {
  return head.bias && !head.dtype && size_of(head.bias->dtype()) > size_of(product_dtype(head));
}

HeadShard shard_of(const LinearHead& head) {
  return head.shard.value_or(HeadShard{0, head.weight.shape()[0], head.weight.shape()[0], {}});
}

HeadOperands::HeadOperands(const LinearHead& given, const KeptTokens& tokens, const Context& context,
                           const LinearHead* given_teacher)
    : given(given),
      tokens(tokens),
      context(context),
      dtype(product_dtype(given)),
      accumulator(accumulator_for(dtype)),
      shard(shard_of(given)),
      student(projection_of(given, dtype, tokens)) {
  if (given_teacher != nullptr) {
    // Its logits must have the dtype of the student's.
    const DType own = given.dtype.value_or(product_dtype(*given_teacher));
    teacher = projection_of(*given_teacher, accumulator_for(own) == accumulator ? own : accumulator, tokens);
  }
  if constexpr (gpu::kHasFusedMatmul) {
    const Device device = given.hidden.device();
    check_available(device);
    can_fuse = device.is_cuda() && tokens.count() > 0 && gpu::runs_fused_matmul(device, context) &&
               make_fusable(student, shard, context) &&
               (!teacher || (teacher->hidden.dtype() == dtype && make_fusable(*teacher, shard, context)));
  }
}

}  // namespace sumexp
