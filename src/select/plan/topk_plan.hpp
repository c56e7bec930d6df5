#pragma once

#include <iosfwd>
#include <variant>

#include "core/layout.hpp"
#include "rows/problem.hpp"
#include "runtime/plan/device_limits.hpp"
#include "runtime/plan/fast_divisor.hpp"
#include "sumexp/context.hpp"
#include "sumexp/selection.hpp"

// Cut a row into pieces, and order them by their best places. The row's k best places then lie in its k best pieces,
// ties included. So a row is read once for its total and its pieces' peaks, and at most about k pieces again.
namespace sumexp::plan {

inline constexpr int kTopkPack = 8;                   // places, and keys, that a lane takes at a time
inline constexpr int kMostSelected = 32 * kTopkPack;  // by one warp or block; a larger k takes a sort
inline constexpr int kMostTopkThreads = 512;
inline constexpr int kFoldThreads = 128;
inline constexpr int kShortIndexBits = 13;  // that a float has to spare when it holds a half

// The type in which a kernel holds places: x's own, or for scores with a cap, bias or mask, the accumulator.
struct HeldType {
  DType dtype;
  bool is_scored;
};

// The places that a lane has in flight while it folds a long row.
constexpr int fold_places(int held_bytes, bool is_scored) { return is_scored ? kTopkPack : held_bytes == 2 ? 32 : 16; }

// Blocks that start before the previous kernel has ended ask the L2 cache for their share of x meanwhile.
struct Prefetch {
  int early_blocks = 0;
  int bytes = 0;
  std::int64_t begin = 0;  // x's addresses
  std::int64_t end = 0;
};

// A block stages whole rows in shared memory. A few lanes of a warp take each row through sorting networks, and its
// pieces are packs.
struct ShortRows {
  HeldType held;
  int blocks;
  int threads;
  int rows;            // a block
  int neighbour_bits;  // of the rows that neighbouring threads read and write
  int lane_bits;       // of the lanes that share a row
  int list_bits;       // of those that hold one sorted list between them
  int packs;
  bool picks_packs;     // before places; otherwise every place goes through the network
  int most_candidates;  // places that reach the peak of the last pack picked; if there are more, all its places count
  bool is_aligned;      // rows are dense, and start at multiples of 16 bytes
  FastDivisor pieces;   // in which a row is staged
  FastDivisor k;
  bool has_flat_results;       // the rows' results follow each other in memory
  Prefetch prefetch;           // each block also asks for the rows of a later one
  bool prefetches_each_place;  // the bytes are those of one place in all of a block's rows
  // In shared memory: a header for each row, then their places, then their lists of keys and candidates.
  int places_offset;
  int places_pitch;
  int lists_offset;
  int lists_pitch;
  int shared_bytes;
};

// One launch folds each section of a row. In the next, a block for each row selects from the sections' records.
struct LongRows {
  HeldType held;
  int section_bits;
  FastDivisor sections;    // a row
  FastDivisor neighbours;  // rows that lie between a row's places in memory
  int lane_bits;           // of the lanes that fold a section
  int alignment;           // in bytes of x; a row's first section starts early, so that all start at a multiple of this
  int fold_blocks;
  Prefetch prefetch;
  int threads;     // that select
  int group_bits;  // of those that make one offer
  int capacity;    // for keys that reach the floor
  int shared_bytes;
  std::int64_t sorted_sections;  // whose places a sort takes: all, or the k best
  // Scratch memory: a record for each section, then for a sort, three lists of keys a row.
  std::int64_t list_keys;
  std::int64_t lists_offset;
  std::int64_t scratch_bytes;
};

using TopkPlan = std::variant<ShortRows, LongRows>;

constexpr int short_row_header_bytes(int accumulator_bytes, bool is_scored) {
  return (accumulator_bytes == 4 ? 32 : 48) + (is_scored ? 16 : 0);
}

// Whether one plan can take all of a problem's rows, with little scratch memory.
bool fits_one_topk_plan(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                        const PlanHints& hints);

// `hints.strategy` chooses short rows with `block` and long ones otherwise, and `hints.parts` the number of sections,
// or for short rows, by being even, that candidates are collected.
TopkPlan plan_topk(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
                   const PlanHints& hints);

// A sort's sorted runs of keys. Each pass merges them in pairs, and keeps the k best.
struct SortedRuns {
  std::int64_t count;  // a row
  std::int64_t keys;   // a run

  static SortedRuns of(std::int64_t keys) { return {ceil_div<std::int64_t>(keys, kMostSelected), kMostSelected}; }
  [[nodiscard]] SortedRuns merged(std::int64_t k) const {
    return {(count + 1) / 2, std::min(2 * keys, round_up<std::int64_t>(k, kTopkPack))};
  }
};

std::ostream& operator<<(std::ostream& stream, const TopkPlan& plan);

}  // namespace sumexp::plan
