#include "head/plan/tile_schedule.hpp"

#include "core/layout.hpp"

namespace sumexp::plan {
namespace {

// Clusters that share a span drift apart along it, until one no longer finds the other's weights in the cache.
constexpr int kLongestSpan = 16;
constexpr double kStepsToStartARun = 0.02;

}  // namespace

TileSchedule schedule_tiles(std::int64_t tokens, std::int64_t classes, std::int64_t token_bytes, int multiprocessors,
                            int l2_bytes) {
  const auto bands = static_cast<int>(ceil_div<std::int64_t>(tokens, kBandTokens));
  const auto steps = static_cast<int>(ceil_div<std::int64_t>(classes, kStepClasses));
  const int clusters = multiprocessors / kClusterBlocks;
  const auto cost = [&](int spans) {
    return ceil_div(bands * spans, clusters) * (ceil_div(steps, spans) + kStepsToStartARun);
  };
  const int fewest = ceil_div(steps, kLongestSpan);
  int spans = fewest;
  for (int each = fewest; each <= std::min(steps, 2 * fewest + ceil_div(4 * clusters, bands)); ++each) {
    if (cost(each) < cost(spans)) spans = each;
  }
  // Each half of the cache holds its own copy of what both read.
  const auto fitting = static_cast<int>(std::max<std::int64_t>(l2_bytes / 3 / (kBandTokens * token_bytes), 1));
  return {bands, steps, spans, ceil_div(bands, ceil_div(bands, fitting)), std::min(clusters, bands * spans)};
}

}  // namespace sumexp::plan
