#pragma once

#include <iosfwd>
#include <optional>

#include "tensor/plan/map_plan.hpp"

// A transposing copy of any sizes and alignment. A block takes a slab: a tile that may span several matrices. It reads
// that into shared memory, transposes it there, and writes it out. Both sides are as misaligned in shared memory as in
// global memory, so all of it moves in aligned packets.
namespace sumexp::plan {

inline constexpr int kSlabStrip = 8;  // elements that a thread transposes at a time

// The result, whose runs go along x, or the input, whose runs go along y. Distances are in bytes.
struct SlabSide {
  std::byte* data;
  std::int64_t stride;  // between runs
  bool is_one_run;      // its runs are joined, since they are adjacent and short of whole packets
  FastDivisor packets;  // that a run may touch
  int shared_offset;
  int pitch;  // between runs in shared memory
  Indexer<std::int32_t> indexer;
};

// Sizes along x, y and the other dimensions. A slab spans several of the others only if both sides are dense.
struct SlabSizes {
  int of[3];
};

struct SlabPlan {
  int element_bytes;
  unsigned blocks;
  int threads;
  int shared_bytes;
  SlabSizes whole;
  SlabSizes slab;
  FastDivisor slabs[2];  // along x and y
  bool goes_along_y;     // the order of blocks, so that those which share sectors meet in the L2 cache
  int long_side;         // the side with the longer runs, which are cut into strips
  FastDivisor strips;    // in such a run
  FastDivisor short_size;
  const std::byte* input_end;
  SlabSide sides[2];
};

// For a problem as for_each_part gives it. None unless it is a transposing copy of bits with a unit stride on both
// sides, and slabs beat the `other` plan. `hints.strategy` keeps that plan with `block`, and chooses slabs otherwise.
// `hints.rows` sets a slab's bytes, `hints.lanes` its size along x, and `hints.threads` the block's.
std::optional<SlabPlan> plan_slabs(const MapProblem& given, const MapPlan& other, const PlanHints& hints);

std::ostream& operator<<(std::ostream& stream, const SlabPlan& plan);

}  // namespace sumexp::plan
