#pragma once

#include <type_traits>

#include "plan/tile_plan.hpp"

// The tile kernel's index arithmetic. Tests replay it on the host.
namespace sumexp::plan {

// One operand's part of a tile.
struct Box {
  std::byte* global;  // the lowest byte of the first run
  int shared;         // where that byte is staged
  int origin;         // where the tile's first element is staged
  int run_bytes;
  int counts[2];
  bool is_at_end;  // of its operand, so that a whole chunk might reach past that
};

struct Tile {
  int extents[kTileDims];
  int part;
  std::byte* origins[kSlots];
  Box boxes[kStagedSlots];
};

// The places of a tile's row that may be visible.
struct Range {
  int begin;
  int end;
};

SUMEXP_INLINE int tile_extent(const GridPlan& plan, int dim, int index) {
  return index + 1 == plan.grid[dim].divisor() ? plan.last_extents[dim] : plan.extents[dim];
}

// Fills in what concerns one slot. Slot 0 also fills in the rest.
SUMEXP_INLINE void locate(const TilePlan& plan, int number, int slot, Tile& tile) {
  int rest = plan.rereads ? plan.tiles - 1 - number : number;
  if (plan.sharers.divisor() > 1) {
    const auto [rows, part] = plan.grid[kAxis].divide(rest);
    const auto [others, sharer] = plan.sharers.divide(rows);
    const auto [beyond, near] = plan.between.divide(others);
    rest = ((beyond * plan.sharers.divisor() + sharer) * plan.between.divisor() + near) * plan.grid[kAxis].divisor() +
           part;
  }
  std::int64_t offset = 0;
  const auto step = [&](int d) {
    const auto [quotient, index] = plan.grid[d].divide(rest);
    rest = quotient;
    offset += index * plan.grid_stride(d, slot);
    return index;
  };
  int extents[kTileDims];
  for (int d = 0; d < kTileDims; ++d) {
    const int index = step(d);
    extents[d] = tile_extent(plan, d, index);
    if (slot == 0) tile.extents[d] = extents[d];
    if (slot == 0 && d == kAxis) tile.part = index;
  }
  SUMEXP_NO_UNROLL
  for (int d = kTileDims; d < plan.grid_rank; ++d) step(d);
  // kQuery has no memory, so this is done on integers.
  std::byte* const origin = reinterpret_cast<std::byte*>(reinterpret_cast<std::intptr_t>(plan.data[slot]) + offset);
  tile.origins[slot] = origin;
  if (slot >= kStagedSlots) return;

  const Staging& staging = plan.staging[slot];
  Box box{origin, 0, 0, staging.element_bytes, {1, 1}, false};
  for (int d = 0; d < kTileDims; ++d) {
    if ((staging.run_dims >> d & 1) != 0) box.run_bytes *= extents[d];
    if (staging.loops[0].dim == d) box.counts[0] = extents[d];
    if (staging.loops[1].dim == d) box.counts[1] = extents[d];
  }
  const int below_origin = staging.reversed ? box.run_bytes - staging.element_bytes : 0;
  box.global -= below_origin;
  box.shared = staging.offset + static_cast<int>(reinterpret_cast<std::uintptr_t>(box.global) % kChunkBytes);
  box.origin = box.shared + below_origin;
  if (!staging.aligned && staging.method == CopyMethod::chunks) {
    std::int64_t end = offset - below_origin + box.run_bytes;
    for (int i = 0; i < 2; ++i)
      end += staging.loops[i].global_stride > 0 ? (box.counts[i] - 1) * staging.loops[i].global_stride : 0;
    box.is_at_end = end + kChunkBytes > staging.reach;
  }
  tile.boxes[slot] = box;
}

// Bytes [begin, end) of a run are wanted.
struct Run {
  std::byte* global;
  int shared;
  int begin;
  int end;

  // The nearest multiples of 16 bytes in memory.
  [[nodiscard]] SUMEXP_INLINE int round_down(int byte) const { return byte - ((shared + byte) & (kChunkBytes - 1)); }
  [[nodiscard]] SUMEXP_INLINE int round_up(int byte) const { return round_down(byte + kChunkBytes - 1); }
};

SUMEXP_INLINE Run whole_run(const Staging& staging, const Box& box, int i, int j) {
  const auto& [first, second] = staging.loops;
  return {box.global + j * second.global_stride + i * first.global_stride,
          box.shared + j * second.shared_stride + i * first.shared_stride, 0, box.run_bytes};
}

// The chunks of a run that a copy moves. A read starts at the chunk that has the first wanted byte, since allocations
// are aligned, and ends exactly. A write leaves partial chunks to loose_element.
template <bool kLoads>
SUMEXP_INLINE Run chunks_of_run(const Staging& staging, const Box& box, const Range* ranges, int i, int j) {
  Run run = whole_run(staging, box, i, j);
  if constexpr (!kLoads) return {run.global, run.shared, run.round_up(0), run.round_down(run.end)};
  const auto& [first, second] = staging.loops;
  if (staging.clip == Clip::within_runs) {
    const Range range = ranges[i * first.row_stride + j * second.row_stride];
    if (range.begin >= range.end) return {run.global, run.shared, 0, 0};
    const int end = run.round_up(range.end * staging.element_bytes);
    run.begin = range.begin * staging.element_bytes;
    if (end < run.end) run.end = end;
  } else if (staging.clip == Clip::whole_runs) {
    const int place = first.dim == kAxis ? i : j;
    if (place < ranges[0].begin || place >= ranges[0].end) return {run.global, run.shared, 0, 0};
  }
  run.begin = run.round_down(run.begin);
  return run;
}

// Calls `copy(global, shared, bytes)` for each run that `thread` hands to the copy engine. Only a read's bytes may not
// be a multiple of 16.
template <bool kLoads, class Copy>
SUMEXP_INLINE void for_each_bulk(const Staging& staging, const Box& box, const Range* ranges, int thread, int threads,
                                 Copy&& copy) {
  // A warp's threads hand theirs over one after another, so the warps take the runs in turn.
  SUMEXP_NO_UNROLL
  for (int index = thread % kWarp * (threads / kWarp) + thread / kWarp;
       index < staging.first_loop.divisor() * box.counts[1]; index += threads) {
    const auto [j, i] = staging.first_loop.divide(index);
    if (i >= box.counts[0]) continue;
    const Run run = chunks_of_run<kLoads>(staging, box, ranges, i, j);
    if (run.begin < run.end) copy(run.global + run.begin, run.shared + run.begin, run.end - run.begin);
  }
}

// Calls `copy(global, shared, bytes)` for each chunk that falls to `thread`. Only a read's may have under 16 bytes.
template <bool kLoads, class Copy>
SUMEXP_INLINE void for_each_chunk(const Staging& staging, const Box& box, const Range* ranges, int thread,
                                  Copy&& copy) {
  const auto [own_run, own_chunk] = staging.run_threads.divide(thread);
  const int runs_at_once = staging.runs_at_once;
  const int step = staging.run_threads.divisor() * kChunkBytes;
  if (own_run >= runs_at_once) return;
  SUMEXP_NO_UNROLL
  for (int j = 0; j < box.counts[1]; ++j) {
    if (kLoads && (staging.clip != Clip::none || box.is_at_end)) {
      SUMEXP_NO_UNROLL
      for (int i = own_run; i < box.counts[0]; i += runs_at_once) {
        const Run run = chunks_of_run<kLoads>(staging, box, ranges, i, j);
        SUMEXP_NO_UNROLL
        for (int byte = run.begin + own_chunk * kChunkBytes; byte < run.end; byte += step) {
          copy(run.global + byte, run.shared + byte, run.end - byte < kChunkBytes ? run.end - byte : kChunkBytes);
        }
      }
      continue;
    }
    // A thread keeps to one chunk of each run, so that it only steps from run to run.
    SUMEXP_NO_UNROLL
    for (int byte = own_chunk * kChunkBytes;
         byte < box.run_bytes + (staging.aligned ? 0 : kChunkBytes - staging.element_bytes); byte += step) {
      Run run = whole_run(staging, box, own_run, j);
      run.global += byte;
      run.shared += byte;
      const auto for_each_run = [&](auto&& body) {
        const auto take = [&] {
          body();
          run.global += runs_at_once * staging.loops[0].global_stride;
          run.shared += runs_at_once * staging.loops[0].shared_stride;
        };
        int left = box.counts[0] - own_run;
        SUMEXP_NO_UNROLL
        for (; left > 3 * runs_at_once; left -= 4 * runs_at_once) take(), take(), take(), take();
        SUMEXP_NO_UNROLL
        for (; left > 0; left -= runs_at_once) take();
      };
      if (staging.aligned) {
        for_each_run([&] { copy(run.global, run.shared, kChunkBytes); });
        continue;
      }
      for_each_run([&] {
        const int phase = run.shared & (kChunkBytes - 1);
        const int left = box.run_bytes - byte + phase;
        if (kLoads ? left > 0 : left >= kChunkBytes && byte >= phase) {
          copy(reinterpret_cast<std::byte*>(reinterpret_cast<std::intptr_t>(run.global) & -kChunkBytes),
               run.shared - phase, kChunkBytes);
        }
      });
    }
  }
}

struct Element {
  std::byte* global;  // null if there is none
  int shared;
};

// One of the elements that are copied singly. `index` may be past the last.
template <bool kLoads>
SUMEXP_INLINE Element loose_element(const Staging& staging, const Box& box, int index) {
  const auto [run_index, element] = staging.elements_a_run.divide(index);
  const auto [j, i] = staging.first_loop.divide(run_index);
  if (i >= box.counts[0] || j >= box.counts[1]) return {};
  const Run run = whole_run(staging, box, i, j);
  int byte = element * staging.element_bytes;
  if (kLoads || staging.method == CopyMethod::elements) {
    return byte < run.end ? Element{run.global + element * staging.element_stride, run.shared + byte} : Element{};
  }
  const int head_end = run.round_up(0);
  const bool is_head = byte < kChunkBytes;
  if (!is_head) byte += run.round_down(run.end) - kChunkBytes;
  return byte < run.end && is_head == (byte < head_end) ? Element{run.global + byte, run.shared + byte} : Element{};
}

// Where a row lies in its tile.
struct RowPosition {
  int inner;
  int outer;
  bool exists;  // if not, the position is the first row's
};

SUMEXP_INLINE RowPosition position_of(const GridPlan& plan, const int (&extents)[kTileDims], int row) {
  const auto [outer, inner] = plan.inner_rows.divide(row);
  const bool exists = inner < extents[kInner] && outer < extents[kOuter];
  return {exists ? inner : 0, exists ? outer : 0, exists};
}

// For the kernels that stage nothing, which have at most two row dimensions: a tile's part, and a row's position in the
// whole problem.
struct DirectRow {
  int part;
  int places;
  RowPosition position;
};

SUMEXP_INLINE DirectRow locate_directly(const GridPlan& plan, int number, int row) {
  const auto [rest, part] = plan.grid[kAxis].divide(plan.rereads ? plan.tiles - 1 - number : number);
  const auto [outer, inner] = plan.grid[kInner].divide(rest);
  const int extents[kTileDims] = {tile_extent(plan, kAxis, part), tile_extent(plan, kInner, inner),
                                  tile_extent(plan, kOuter, outer)};
  const RowPosition own = position_of(plan, extents, row);
  return {part,
          extents[kAxis],
          {inner * plan.extents[kInner] + own.inner, outer * plan.extents[kOuter] + own.outer, own.exists}};
}

// How many of a row's states in kStatesIn fall to a tile with this extent along the axis.
SUMEXP_INLINE int states_to_merge(const GridPlan& plan, int extent) {
  return plan.parts == Parts::of_states ? extent : plan.states_in;
}

template <int N>
using PackSize = std::integral_constant<int, N>;

// Calls `take(PackSize<N>, place)` for each pack of `range` that falls to `lane`. A pack's places lie a round of the
// lanes apart. Packs fit exactly, so no place needs a bounds check.
template <int kLargest, class Take>
SUMEXP_INLINE void for_each_pack(int lane_bits, int lane, Range range, Take&& take) {
  // Those that all lanes have, so that they part ways only over the last single place.
  int turns = (range.end - range.begin) >> lane_bits;
  int place = range.begin + lane;
  const auto take_all = [&]<int N>(PackSize<N> size) {
    SUMEXP_NO_UNROLL
    for (; turns >= N; turns -= N, place += N << lane_bits) take(size, place);
  };
  if constexpr (kLargest > kGroup) take_all(PackSize<kLargest>{});
  take_all(PackSize<kGroup>{});
  SUMEXP_NO_UNROLL
  for (; place < range.end; place += 1 << lane_bits) take(PackSize<1>{}, place);
}

// Likewise, where a pack has groups that lie a round of the lanes apart, or a single place.
// `phase` is the row's first place's position within an aligned group.
template <int kLargest, class Take>
SUMEXP_INLINE void for_each_pack_of_groups(int lane_bits, int lane, Range range, int phase, Take&& take) {
  const int aligned = range.begin + (-(phase + range.begin) & (kGroup - 1));
  const int body_begin = aligned < range.end ? aligned : range.end;
  const int body_end = body_begin + ((range.end - body_begin) & -kGroup);
  int place = body_begin + lane * kGroup;
  if constexpr (kLargest > kGroup) {
    SUMEXP_NO_UNROLL
    for (int turns = (body_end - body_begin) >> lane_bits; turns >= kLargest; turns -= kLargest) {
      take(PackSize<kLargest>{}, place);
      place += kLargest << lane_bits;
    }
  }
  SUMEXP_NO_UNROLL
  for (; place < body_end; place += kGroup << lane_bits) take(PackSize<kGroup>{}, place);
  // The places before the first group follow on from the last.
  SUMEXP_NO_UNROLL
  for (place = body_end + lane; place < range.end + body_begin - range.begin; place += 1 << lane_bits) {
    take(PackSize<1>{}, place < range.end ? place : place - range.end + range.begin);
  }
}

// How far a pack's i-th place lies from its first.
SUMEXP_INLINE int place_in_pack(bool groups, int lane_bits, int i) {
  return groups ? i % kGroup + (i / kGroup * kGroup << lane_bits) : i << lane_bits;
}

// How far from its box's origin a row is staged.
SUMEXP_INLINE int row_offset(const Staging& staging, const RowPosition& row) {
  return row.inner * staging.strides[kInner] + row.outer * staging.strides[kOuter];
}

}  // namespace sumexp::plan
