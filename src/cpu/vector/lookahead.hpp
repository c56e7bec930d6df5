#pragma once

#include <cstdint>

#include "core/portable.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// Walks over memory that a later pass will need, and asks the cache for a vector's worth of it with each vector of
// arithmetic, so that the two overlap. The memory lies in runs, and need not be readable.
class Lookahead {
 public:
  // One that asks for nothing.
  Lookahead() = default;
  // All in bytes. A run that is not positive has no end.
  Lookahead(std::uintptr_t start, std::int64_t step, std::int64_t run, std::int64_t stride)
      : next_(start), run_start_(start), step_(step), run_(run > 0 ? run : ~std::uintptr_t{0}), stride_(stride) {}

  // Vectors along rows take one run a row. Across rows, they take one run after the other.
  template <bool kAlong, int kVectors>
  SUMEXP_INLINE void advance() {
    if (step_ == 0) return;
    // Strided runs may share their sets in the first cache, so these go to the second.
    constexpr int kLocality = kAlong ? 3 : 2;
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + i * step_), 0, kLocality);
    }
    next_ += kVectors * step_;
    if (!kAlong && next_ - run_start_ >= run_) start_next_run();
  }

  SUMEXP_INLINE void start_next_run() { next_ = run_start_ += stride_; }

 private:
  std::uintptr_t next_ = 0;
  std::uintptr_t run_start_ = 0;
  std::int64_t step_ = 0;
  std::uintptr_t run_ = 0;
  std::int64_t stride_ = 0;
};

// What one pass over a tile asks for. Memory is busy all the time only if every long pass has a share.
struct Lookaheads {
  Lookahead first;
  Lookahead second;

  template <bool kAlong, int kVectors>
  SUMEXP_INLINE void advance() {
    first.advance<kAlong, kVectors>();
    second.advance<kAlong, kVectors>();
  }

  template <bool kAlong>
  SUMEXP_INLINE void end_strip() {
    if constexpr (kAlong) {
      first.start_next_run();
      second.start_next_run();
    }
  }
};

}  // namespace sumexp::host::SUMEXP_TARGET
