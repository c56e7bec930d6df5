#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.hpp"
#include "runtime/plan/fast_divisor.hpp"
#include "sumexp/dims.hpp"

namespace sumexp::plan {

// Leaves the quotient in `number`, and returns the remainder.
SUMEXP_INLINE std::uint32_t split(std::uint32_t& number, const FastDivisor& divisor) {
  const FastDivisor::Result result = divisor.divide(static_cast<int>(number));
  number = result.quotient;
  return result.remainder;
}

// Turns positions in a traversal, below 2^31, into one array's offsets. It merges the dimensions that this array
// allows, so a dense array costs no division, whatever the others in the traversal look like.
template <class Offset>
struct Indexer {
  using Wrapping = std::make_unsigned_t<Offset>;
  struct Step {
    FastDivisor size;  // of the dimension before
    Wrapping jump;     // added to the offset each time that dimension wraps around
  };

  Wrapping stride = 0;
  int step_count = 0;
  Step steps[kMaxRank - 1];

  Indexer() = default;
  // Over the dimensions from `first` on, the innermost first.
  Indexer(const Dims& shape, const Dims& strides, int first = 0) {
    if (first >= shape.size()) return;
    stride = static_cast<Wrapping>(strides[first]);
    std::int64_t run = shape[first];
    for (int d = first + 1; d < shape.size(); run *= shape[d++]) {
      const std::int64_t jump = strides[d] - strides[d - 1] * shape[d - 1];
      if (jump == 0) continue;
      steps[step_count++] = {FastDivisor(run), static_cast<Wrapping>(jump)};
      run = 1;
    }
  }

  template <int N>
  SUMEXP_INLINE void locate(const std::uint32_t (&positions)[N], Offset (&offsets)[N]) const {
    std::uint32_t rest[N];
    Wrapping sums[N];
    for (int i = 0; i < N; ++i) sums[i] = (rest[i] = positions[i]) * stride;
    SUMEXP_NO_UNROLL
    for (int s = 0; s < step_count; ++s) {
      for (int i = 0; i < N; ++i) {
        split(rest[i], steps[s].size);
        sums[i] += rest[i] * steps[s].jump;
      }
    }
    for (int i = 0; i < N; ++i) offsets[i] = static_cast<Offset>(sums[i]);
  }

  SUMEXP_INLINE Offset operator()(std::uint32_t position) const {
    Offset offset[1];
    locate({position}, offset);
    return offset[0];
  }
};

}  // namespace sumexp::plan
