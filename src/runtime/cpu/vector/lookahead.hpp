#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "core/layout.hpp"
#include "core/portable.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// The processor's own prefetching starts anew on each page, and does not follow many lines at once.
enum CacheLevel : std::uint8_t { kSecondCache = 2, kFirstCache = 3 };

// The address need not be readable.
template <CacheLevel kLevel>
SUMEXP_INLINE void fetch(std::uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kLevel);  // NOLINT(performance-no-int-to-ptr)
}

template <CacheLevel kLevel>
SUMEXP_INLINE void fetch_beyond(const void* address, std::uintptr_t bytes) {
  fetch<kLevel>(reinterpret_cast<std::uintptr_t>(address) + bytes);
}

// Walks over memory that a later pass will need, and asks the cache for a vector's worth of it with each vector of
// arithmetic, so that the two overlap. The memory lies in runs.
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
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) fetch<kAlong ? kFirstCache : kSecondCache>(next_ + i * step_);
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

// One side of a tile of an operand.
struct Stretch {
  int count;
  std::int64_t stride;  // in bytes

  [[nodiscard]] SUMEXP_INLINE bool lies_inside(Stretch other) const {
    return stride != 0 && std::abs(stride) < std::abs(other.stride);
  }
};

// These two cover a tile in the order of its memory, with as many steps as a pass has vectors. Where those run against
// that order, or the tile has no wide gaps, each takes an equal share of its span.

template <int kWidth>
SUMEXP_INLINE Lookahead look_along(std::uintptr_t start, Stretch rows, Stretch places) {
  if (!rows.lies_inside(places)) return {start, places.stride * kWidth, 0, rows.stride};
  const std::int64_t share = places.stride / rows.count;
  return {start, share * kWidth, 0, share * places.count};
}

template <int kWidth>
SUMEXP_INLINE Lookahead look_across(std::uintptr_t start, Stretch rows, Stretch places) {
  if (rows.lies_inside(places)) {
    const int lanes = round_up(rows.count, kWidth);
    if (places.stride <= rows.stride * lanes) return {start, places.stride * kWidth / lanes, 0, 0};
    return {start, rows.stride * kWidth, rows.stride * lanes, places.stride};
  }
  if (rows.stride <= places.stride * (places.count + kWidth))
    return {start, rows.stride * kWidth / std::max(places.count, 1), 0, 0};
  return {start, places.stride * kWidth, places.stride * round_up(places.count, kWidth), rows.stride};
}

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
