#include "head/loss.hpp"

#include "core/description.hpp"

namespace sumexp {

HeadChunk chunk_without_logits(const Slice& rows, DType dtype, Device device, const Shard& shard) {
  const View none = description(dtype, {length_of(rows), 0}, {0, 1}, device);
  return {none, none, rows, shard};
}

}  // namespace sumexp
