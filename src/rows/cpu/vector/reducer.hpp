#pragma once

#include <bit>
#include <cstdint>

#include "rows/cpu/vector/block.hpp"
#include "rows/cpu/vector/kernels.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// A Block with an operation's kernels, and room for its rows' states.
template <class T>
class Reducer : public Block<T> {
 public:
  Reducer(const RowProblem& problem, const Tiling& tiling, int own_fields = kMostRowFields)
      : Block<T>(problem, tiling, own_fields + kMostStateFields * levels_for(problem, tiling)),
        kernels(kernels_for<T>(problem.op, tiling)),
        own_fields_(own_fields) {}

  // Values a row for the caller's own use.
  [[nodiscard]] Plane<T> own_fields() const { return this->spare_fields(0); }
  [[nodiscard]] Plane<T> states(int level = 0) const {
    return this->spare_fields(own_fields_ + kMostStateFields * level);
  }

  // Leaves in states() the merge of `count` parts, each of which `make(index, states)` fills in. They join pairwise,
  // in a tree that stays the same if aligned runs of a power of two have been merged beforehand.
  template <class Make>
  SUMEXP_INLINE void merge_parts(std::int64_t count, Make make) {
    int depth = 0;
    for (std::int64_t index = 0; index < count; ++index) {
      make(index, states(depth++));
      int merges = index + 1 == count ? depth - 1 : std::countr_one(static_cast<std::uint64_t>(index));
      for (; merges > 0; --merges, --depth) kernels.merge(this->tile(), states(depth - 2), states(depth - 1));
    }
  }

  const Kernels<T> kernels;

 private:
  static int levels_for(const RowProblem& problem, const Tiling& tiling) {
    return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(std::max(tiling.pieces, problem.states_in))));
  }

  int own_fields_;
};

}  // namespace sumexp::host::SUMEXP_TARGET
