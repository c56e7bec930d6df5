#include "rows/plan/chooser.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "rows/plan/kernel_form.hpp"
#include "rows/plan/tile_shape.hpp"

namespace sumexp::plan {
namespace {

using std::int64_t;

constexpr int64_t kDirectPlaces = 8192;  // a multiprocessor, up to which latency counts more than instructions
constexpr int64_t kBusyThreads = 256;    // a multiprocessor, that a small problem is spread over
constexpr int64_t kLeastShare = 8;

int element_bytes(const RowProblem& problem) { return size_of(problem.lead().dtype); }
int64_t places_in(const RowProblem& problem) { return std::max<int64_t>(problem.width, 1) * problem.rows.product(); }

// Streaming needs several packs a lane to hide its reads. Staging costs little if a tile is one run, most so for
// halves.
bool prefers_stream(const RowProblem& problem) {
  const int bytes = element_bytes(problem);
  if (!takes_columns(problem)) return bytes >= 4 && problem.width * bytes >= 1 << 20;
  const int64_t most_staged = bytes == 2 ? 128 : bytes == 4 ? 64 : 0;
  return problem.width * input_bytes(problem) >= 128 * bytes && extent_of(problem, kInner) > most_staged;
}

// A thread's set-up and merges cost as much as 40 places, which speaks for a large share. But the longer a tile
// takes, the longer memory idles at a launch's start and end. So the share is small where instructions are to spare.
int staged_share_bytes(const RowProblem& problem, KernelKind kernel, const DeviceLimits& limits) {
  const int bytes = element_bytes(problem);
  const bool emits = static_cast<bool>(problem[kOut]);
  const bool has_masks = form_of(problem).features != kPlain;
  const bool is_plain = !problem[kTarget] && !has_masks && place_bytes(problem) == bytes;
  if (kernel == KernelKind::narrow) {
    if (is_plain) return emits && bytes < 8 ? 128 : 192;
    return !emits || (has_masks && bytes == 2) ? 384 : 256;
  }
  // Half as many threads of a float64 kernel run at once.
  const bool columns = takes_columns(problem);
  if (bytes == 8) return problem.width >= 200 || problem[kFirst] || columns ? 512 : 256;
  const int64_t long_width = problem[kTarget] ? 512 : problem[kFirst] ? kLongRow / 2 : kLongRow;
  if (!emits) return !columns && problem.width >= long_width ? 512 : 256;
  if (is_heavy_divergence(problem)) return 384;
  const bool is_thin = columns && bytes == 4 && extent_of(problem, kInner) * bytes <= kSectorBytes;
  const int64_t longest_light = columns ? 256 : bytes == 4 && !fits_the_cache(problem, limits) ? 65536 : 8192;
  return is_plain && (is_thin || problem.width <= longest_light) ? 128 : 256;
}

// For a problem that fills the GPU.
int64_t full_share(const RowProblem& problem, KernelKind kernel, const DeviceLimits& limits) {
  if (is_staged(kernel)) return staged_share_bytes(problem, kernel, limits) / place_bytes(problem);
  if (kernel == KernelKind::direct) return 2 * kLeastShare;
  if (element_bytes(problem) == 2) return 192;
  return element_bytes(problem) == 4 && takes_columns(problem) ? 96 : 64;
}

}  // namespace

KernelKind choose_kernel(const RowProblem& problem, const DeviceLimits& limits, const PlanHints& hints) {
  const KernelForm form = form_of(problem);
  const auto suits = [&](KernelKind kernel) {
    return form.suits(kernel, problem.op) && (is_staged(kernel) || has_few_row_dimensions(problem));
  };
  const bool is_small = !hints.as_large && places_in(problem) <= limits.multiprocessors * kDirectPlaces;
  if (is_small && suits(KernelKind::direct)) return KernelKind::direct;
  const bool is_held =
      problem.width > 0 && problem.width <= (form.accumulator == DType::float32 ? kMostHeld : kMostHeldDoubles);
  const bool is_whole =
      hints.lanes <= 1 && hints.strategy <= Strategy::block && !problem[kStatesIn] && !problem[kStatesOut];
  if (is_held && is_whole && suits(KernelKind::narrow) && !loops_over_tiles(problem, hints)) return KernelKind::narrow;
  const bool only_folds = !problem[kOut] && !problem[kStatesIn];
  return only_folds && suits(KernelKind::stream) && prefers_stream(problem) ? KernelKind::stream : KernelKind::lanes;
}

// Its merges cost a thread as much as 30 places, and halves leave no instructions to spare.
bool is_heavy_divergence(const RowProblem& problem) {
  return problem.op == RowOp::kl_divergence && problem[kOut] && element_bytes(problem) == 2 && !takes_columns(problem);
}

// A launch that will probably find nothing to do costs as much as starting its blocks.
bool loops_over_tiles(const RowProblem& problem, const PlanHints& hints) {
  const bool has_many_tiles = hints.as_large || places_in(problem) * element_bytes(problem) >= 64 << 20;
  const bool can_loop = problem[kOut] && !problem[kStatesIn] && !problem[kStatesOut] &&
                        form_of(problem).suits(KernelKind::looping, problem.op);
  return can_loop && ((problem.settings.skip_if_unit_upstream && has_many_tiles) || hints.blocks > 0);
}

int64_t choose_share(const RowProblem& problem, KernelKind kernel, const DeviceLimits& limits, const PlanHints& hints) {
  const int64_t full = full_share(problem, kernel, limits);
  const int64_t spread = hints.as_large ? kMostShare : places_in(problem) / (limits.multiprocessors * kBusyThreads);
  const int64_t share = std::clamp(std::min(full, spread), kLeastShare, kMostShare);
  return kernel == KernelKind::direct ? round_up(share, kLeastShare) : share;
}

}  // namespace sumexp::plan
