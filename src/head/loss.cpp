#include "head/loss.hpp"

#include "core/description.hpp"
#include "core/fail.hpp"

namespace sumexp {

HeadChunk chunk_without_logits(const Slice& rows, DType dtype, Device device, const Shard& shard) {
  const View none = description(dtype, {rows.stop.value() - rows.start.value(), 0}, {0, 1}, device);
  return {none, none, rows, shard};
}

Tensor HeadLoss::temperature_gradient(const View& /*states*/) {
  fail(ErrorKind::value, "this loss has no gradient in its temperature");
}

}  // namespace sumexp
