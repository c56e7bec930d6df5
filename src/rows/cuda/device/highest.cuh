#pragma once

#include "core/value.hpp"
#include "rows/cuda/device/group.cuh"

namespace sumexp::gpu {

// The maximum of stored values, in which NaN does not count.
template <class Stored>
class Highest {
 public:
  __device__ __forceinline__ void note(Stored value) { highest_ = ops::max(value, highest_); }
  __device__ __forceinline__ void note(const Group<Stored>& group) {
    note(ops::max(ops::max(group[0], group[1]), ops::max(group[2], group[3])));
  }
  [[nodiscard]] __device__ __forceinline__ Stored value() const { return highest_; }

 private:
  Stored highest_ = static_cast<Stored>(-ops::kInfinity);
};

// Halves are compared in pairs, with no conversion.
template <class Stored>
  requires kIsHalf<Stored>
class Highest<Stored> {
 public:
  __device__ __forceinline__ void note(Stored value) { singles_.note(convert<float>(value)); }
  __device__ __forceinline__ void note(const Group<Stored>& group) {
    for (const std::uint32_t& bits : group.pairs) pairs_ = __hmax2(reinterpret_cast<const Pair&>(bits), pairs_);
  }
  [[nodiscard]] __device__ __forceinline__ float value() const {
    return ops::max(singles_.value(), ops::max(__low2float(pairs_), __high2float(pairs_)));
  }

 private:
  using Pair = typename Group<Stored>::Pair;
  static constexpr auto kLowest = static_cast<float>(-ops::kInfinity);

  Highest<float> singles_;
  Pair pairs_{kLowest, kLowest};
};

}  // namespace sumexp::gpu
