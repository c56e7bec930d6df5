#pragma once

#include <algorithm>
#include <cstdint>

#include "core/portable.hpp"

// How the fused matmul deals its tiles of logits out to a fixed number of clusters.
namespace sumexp::plan {

inline constexpr int kTileTokens = 128;
inline constexpr int kTileClasses = 192;
inline constexpr int kClusterBlocks = 2;  // with different tokens, which share each load of the weight
inline constexpr int kTileGroups = 2;     // warpgroups of a block, which take turns at the tensor cores
inline constexpr int kBandTokens = kTileTokens * kClusterBlocks;
inline constexpr int kStepClasses = kTileClasses * kTileGroups;

// What a cluster does without a pause: a band of tokens, for a span of the classes.
struct TileRun {
  int band;
  int span;
  int first_step;
  int end_step;
};

struct TileSchedule {
  int bands;
  int steps;
  int spans;
  int cached_bands;  // whose hidden states stay in the L2 cache while the weight streams past them
  int clusters;

  [[nodiscard]] SUMEXP_INLINE int runs() const { return bands * spans; }
  // Each warpgroup leaves a state for each span of a row.
  [[nodiscard]] int parts() const { return spans * kTileGroups; }

  [[nodiscard]] SUMEXP_INLINE TileRun run(int index) const {
    const int first_band = index / (cached_bands * spans) * cached_bands;
    const int together = std::min(cached_bands, bands - first_band);
    const int rest = index - first_band * spans;
    const int span = rest / together;
    const auto start = [&](int each) { return each * (steps / spans) + std::min(each, steps % spans); };
    return {first_band + rest % together, span, start(span), start(span + 1)};
  }
};

// For at least one token and one class. `token_bytes` are those of a token's hidden states.
TileSchedule schedule_tiles(std::int64_t tokens, std::int64_t classes, std::int64_t token_bytes, int multiprocessors,
                            int l2_bytes);

}  // namespace sumexp::plan
