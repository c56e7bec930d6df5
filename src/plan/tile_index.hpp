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
};

struct Tile {
  int extents[kTileDims];
  int part;
  std::byte* origins[kSlots];
  Box boxes[kPlaceSlots];
};

// The places of a tile's row that may be visible.
struct Range {
  int begin;
  int end;
};

// Fills in what concerns one slot. Slot 0 also fills in the rest.
SUMEXP_INLINE void locate(const TilePlan& plan, int block, int slot, Tile& tile) {
  int rest = plan.descending ? plan.blocks - 1 - block : block;
  std::int64_t offset = 0;
  const auto step = [&](int d) {
    const auto [quotient, index] = plan.grid[d].divide(rest);
    rest = quotient;
    offset += index * plan.grid_strides[d][slot];
    return index;
  };
  int extents[kTileDims];
  for (int d = 0; d < kTileDims; ++d) {
    const int index = step(d);
    extents[d] = index + 1 == plan.grid[d].divisor() ? plan.last_extents[d] : plan.extents[d];
    if (slot == 0) tile.extents[d] = extents[d];
    if (slot == 0 && d == kAxis) tile.part = index;
  }
  for (int d = kTileDims; d < plan.grid_rank; ++d) step(d);
  // kQuery has no memory, so this is done on integers.
  std::byte* const origin = reinterpret_cast<std::byte*>(reinterpret_cast<std::intptr_t>(plan.data[slot]) + offset);
  tile.origins[slot] = origin;
  if (slot >= kPlaceSlots) return;

  const Staging& staging = plan.staging[slot];
  Box box{origin, 0, 0, staging.element_bytes, {1, 1}};
  for (int d = 0; d < kTileDims; ++d) {
    if ((staging.run_dims >> d & 1) != 0) box.run_bytes *= extents[d];
    if (staging.loops[0].dim == d) box.counts[0] = extents[d];
    if (staging.loops[1].dim == d) box.counts[1] = extents[d];
  }
  const int below_origin = staging.reversed ? box.run_bytes - staging.element_bytes : 0;
  box.global -= below_origin;
  box.shared = staging.offset + static_cast<int>(reinterpret_cast<std::uintptr_t>(box.global) % kChunkBytes);
  box.origin = box.shared + below_origin;
  tile.boxes[slot] = box;
}

// Bytes [begin, end) of a run are wanted, and [body_begin, body_end) of them are whole aligned chunks.
struct Run {
  std::byte* global;
  int shared;
  int begin;
  int end;
  int body_begin;
  int body_end;
};

// `kSimple` promises that every run is whole and aligned.
template <bool kSimple>
SUMEXP_INLINE Run run_at(const Staging& staging, const Box& box, const Range* ranges, int i, int j) {
  const auto& [first, second] = staging.loops;
  Run run{box.global + j * second.global_stride + i * first.global_stride,
          box.shared + j * second.shared_stride + i * first.shared_stride,
          0,
          box.run_bytes,
          0,
          box.run_bytes};
  if constexpr (!kSimple) {
    const auto round_down = [&](int byte) { return byte - ((run.shared + byte) & (kChunkBytes - 1)); };
    const auto round_up = [&](int byte) { return round_down(byte + kChunkBytes - 1); };
    const auto lesser = [](int a, int b) { return a < b ? a : b; };
    if (staging.clip == Clip::within_runs) {  // rounded outward, so that clipping makes no loose elements
      const Range range = ranges[i * first.row_stride + j * second.row_stride];
      const bool is_empty = range.begin >= range.end;
      run.end = is_empty ? 0 : lesser(round_up(range.end * staging.element_bytes), run.end);
      run.begin = is_empty ? 0 : -lesser(-round_down(range.begin * staging.element_bytes), 0);
    } else if (staging.clip == Clip::whole_runs) {
      const int place = first.dim == kAxis ? i : j;
      if (place < ranges[0].begin || place >= ranges[0].end) run.end = 0;
    }
    run.body_begin = lesser(round_up(run.begin), run.end);
    run.body_end = run.body_begin + ((run.end - run.body_begin) & -kChunkBytes);
  }
  return run;
}

// Calls `copy(global, shared, bytes)` for each run that `thread` hands to the copy engine.
template <class Copy>
SUMEXP_INLINE void for_each_bulk(const Staging& staging, const Box& box, const Range* ranges, int thread, int threads,
                                 Copy&& copy) {
  for (int index = thread; index < staging.first_loop.divisor() * box.counts[1]; index += threads) {
    const auto [j, i] = staging.first_loop.divide(index);
    if (i >= box.counts[0]) continue;
    const Run run = run_at<false>(staging, box, ranges, i, j);
    if (run.body_begin == run.body_end) continue;
    copy(run.global + run.body_begin, run.shared + run.body_begin, run.body_end - run.body_begin);
  }
}

template <bool kSimple, class Copy>
SUMEXP_INLINE void for_each_chunk_of(const Staging& staging, const Box& box, const Range* ranges, int thread,
                                     int threads, Copy&& copy) {
  const int bits = staging.run_thread_bits;
  const int own_byte = (thread & ((1 << bits) - 1)) * kChunkBytes;
  SUMEXP_NO_UNROLL
  for (int j = 0; j < box.counts[1]; ++j) {
    SUMEXP_NO_UNROLL
    for (int step = own_byte; step < box.run_bytes; step += kChunkBytes << bits) {
      for (int i = thread >> bits; i < box.counts[0]; i += threads >> bits) {
        const Run run = run_at<kSimple>(staging, box, ranges, i, j);
        const int byte = run.body_begin + step;
        if (kSimple || byte < run.body_end) copy(run.global + byte, run.shared + byte);
      }
    }
  }
}

// Calls `copy(global, shared)` for each chunk that falls to `thread`.
template <class Copy>
SUMEXP_INLINE void for_each_chunk(const Staging& staging, const Box& box, const Range* ranges, int thread, int threads,
                                  Copy&& copy) {
  if (staging.loose_elements == 0 && staging.clip == Clip::none) {
    for_each_chunk_of<true>(staging, box, ranges, thread, threads, copy);
  } else {
    for_each_chunk_of<false>(staging, box, ranges, thread, threads, copy);
  }
}

struct Element {
  std::byte* global;  // null if there is none
  int shared;
};

// One of the elements that are copied singly. `index` may be past the last.
SUMEXP_INLINE Element loose_element(const Staging& staging, const Box& box, const Range* ranges, int index) {
  const auto [run_index, element] = staging.elements_a_run.divide(index);
  const auto [j, i] = staging.first_loop.divide(run_index);
  if (i >= box.counts[0] || j >= box.counts[1]) return {};
  int byte = element * staging.element_bytes;
  if (staging.method == CopyMethod::elements) {
    const Run run = run_at<true>(staging, box, ranges, i, j);
    return byte < run.end ? Element{run.global + element * staging.element_stride, run.shared + byte} : Element{};
  }
  const Run run = run_at<false>(staging, box, ranges, i, j);
  const bool is_head = byte < kChunkBytes;
  byte += is_head ? run.begin : run.body_end - kChunkBytes;
  return byte < (is_head ? run.body_begin : run.end) ? Element{run.global + byte, run.shared + byte} : Element{};
}

// Where a row lies in its tile.
struct RowPosition {
  int inner;
  int outer;
  bool exists;  // if not, the position is the first row's
};

SUMEXP_INLINE RowPosition position_of(const TilePlan& plan, const int (&extents)[kTileDims], int row) {
  const auto [outer, inner] = plan.inner_rows.divide(row);
  const bool exists = inner < extents[kInner] && outer < extents[kOuter];
  return {exists ? inner : 0, exists ? outer : 0, exists};
}

// Calls `take(size, place)` for each pack of `range` that falls to `lane`, with the size as an integral_constant.
// Packs fit exactly, so no place needs a bounds check, and a row's lanes differ only in their last single places.
// `phase` is the first place's position within an aligned group.
template <int kLargest, class Take>
SUMEXP_INLINE void for_each_pack(const TilePlan& plan, int lane, Range range, int phase, Take&& take) {
  const int lane_bits = plan.map.lane_bits;
  const int head = plan.groups ? -(phase + range.begin) & (kGroup - 1) : 0;
  const int body_begin = range.begin + head < range.end ? range.begin + head : range.end;
  const unsigned turns = (range.end - body_begin) >> lane_bits;
  int place = body_begin + (plan.groups ? lane * kGroup : lane);
  const auto take_pack = [&]<int N>(std::integral_constant<int, N> size) {
    take(size, place);
    place += N << lane_bits;
  };
  SUMEXP_NO_UNROLL
  for (unsigned packs = turns / kLargest; packs > 0; --packs) take_pack(std::integral_constant<int, kLargest>{});
  if constexpr (kLargest > 8) {
    if ((turns & 8) != 0) take_pack(std::integral_constant<int, 8>{});
  }
  if constexpr (kLargest > kGroup) {
    if ((turns & kGroup) != 0) take_pack(std::integral_constant<int, kGroup>{});
  }
  if (plan.groups) place -= lane * (kGroup - 1);
  if ((turns & 2) != 0) take_pack(std::integral_constant<int, 2>{});
  // The places before the first group follow on from the last.
  const int loose_end = range.end + body_begin - range.begin;
  SUMEXP_NO_UNROLL
  for (; place < loose_end; place += 1 << lane_bits) {
    take(std::integral_constant<int, 1>{}, place < range.end ? place : place - range.end + range.begin);
  }
}

// How far a pack's i-th place lies from its first.
template <int N>
SUMEXP_INLINE int place_in_pack(bool groups, int lane_bits, int i) {
  return N >= kGroup && groups ? i % kGroup + (i / kGroup * kGroup << lane_bits) : i << lane_bits;
}

// Where a row's first place is staged.
SUMEXP_INLINE int row_address(const Staging& staging, int origin, const RowPosition& row) {
  return origin + row.inner * staging.strides[kInner] + row.outer * staging.strides[kOuter];
}

}  // namespace sumexp::plan
