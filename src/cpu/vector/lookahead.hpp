#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// Walks over memory that a later pass will need, and asks the cache for a vector's worth of it with each vector of
// arithmetic, so that the two overlap. The memory lies in runs, and need not be readable.
class Lookahead {
 public:
  Lookahead() = default;
  // Stays at an address that is cached anyway, which costs less than a branch.
  explicit Lookahead(const void* cached) : next_(reinterpret_cast<std::uintptr_t>(cached)) {}
  // All in bytes. `run` is a multiple of `step`.
  Lookahead(std::uintptr_t start, std::int64_t step, std::int64_t run, std::int64_t stride)
      : next_(start), run_start_(start), step_(step), run_(run), stride_(stride) {}

  // Vectors along rows take one run a row. Across rows, they take one run after the other.
  template <bool kAlong>
  SUMEXP_INLINE void advance() {
    if constexpr (kAlong) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_));  // NOLINT(performance-no-int-to-ptr)
      next_ += step_;
    } else {
      // Strided runs may share their sets in the first cache, so these go to the second.
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      next_ += step_;
      if (next_ == run_start_ + run_) start_next_run();
    }
  }

  // Asks at once for the next `count` vectors of a row.
  SUMEXP_INLINE void rush(int count) {
    for (; count > 0; --count) advance<true>();
  }

  SUMEXP_INLINE void start_next_run() { next_ = run_start_ += stride_; }

 private:
  std::uintptr_t next_ = 0;
  std::uintptr_t run_start_ = 0;
  std::int64_t step_ = 0;
  std::int64_t run_ = 1;
  std::int64_t stride_ = 0;
};

// Of the next tile's input, and of this tile's output.
struct Lookaheads {
  Lookahead input;
  Lookahead second_input;  // advanced only by operations that have one
  Lookahead output;

  template <bool kAlong>
  SUMEXP_INLINE void advance() {
    input.advance<kAlong>();
    output.advance<kAlong>();
  }

  template <bool kAlong>
  SUMEXP_INLINE void end_strip() {
    if constexpr (kAlong) {
      input.start_next_run();
      second_input.start_next_run();
      output.start_next_run();
    }
  }
};

}  // namespace sumexp::host::SUMEXP_TARGET
