#pragma once

#include <climits>

#include "rows/cuda/device/tile_row.cuh"

namespace sumexp::gpu {

// The span of each of a tile's rows that lengths, a window and a mask may leave visible. Only that is read.
template <class Variant>
class VisibleRanges {
 public:
  __device__ __forceinline__ VisibleRanges(const plan::TilePlan& plan, const plan::Tile& tile)
      : plan_(plan), tile_(tile) {}

  [[nodiscard]] __device__ plan::Range* data() const { return shared_at<plan::Range>(plan_.ranges_offset); }

  // The whole block calls this, and a barrier follows.
  __device__ __forceinline__ void clear() const {
    SUMEXP_NO_UNROLL
    for (int row = thread(); row <= plan_.rows; row += plan_.map.threads) {
      data()[row] = {INT_MAX, 0};
      counts()[row] = 0;
    }
  }

  // The whole block calls this next, once a mask that is to be scanned has been staged. `span_of(position)` is a row's
  // span before the mask.
  template <class SpanOf>
  __device__ __forceinline__ void find(SpanOf&& span_of) const {
    plan::Range common{0, tile_.extents[plan::kAxis]};
    if (scans() && plan_.shares_mask) {
      scan({}, plan_.rows, thread(), plan_.map.threads, common);
      __syncthreads();
      common = data()[plan_.rows];
    }
    // A row takes all its lanes to scan a mask of its own, and otherwise one thread.
    const bool scans_rows = scans() && !plan_.shares_mask;
    const int step = scans_rows ? plan_.map.teams : plan_.map.threads;
    SUMEXP_NO_UNROLL
    for (int row = scans_rows ? plan_.map.team_of(thread()) : thread(); row < plan_.rows; row += step) {
      const plan::RowPosition position = plan::position_of(plan_, tile_.extents, row);
      const plan::Range range = overlap(common, span_of(position));
      const int entry = row * plan_.range_stride;
      scans_rows ? scan(position, entry, plan_.map.lane_of(thread()), plan_.map.lanes(), range) : widen(entry, range);
    }
    __syncthreads();
  }

  // The part of a row's span that was staged.
  [[nodiscard]] __device__ __forceinline__ plan::Range of(int row, plan::Range span) const {
    return !scans() || span.end == 0 ? span : overlap(span, data()[row * plan_.range_stride]);
  }

  // Whether a mask of single bytes keeps all of that span, as one that pads does. It then need not be applied.
  [[nodiscard]] __device__ __forceinline__ bool is_solid(int row) const {
    if (!scans() || (!plan_.shares_mask && plan_.range_stride == 0)) return false;
    const int entry = plan_.shares_mask ? plan_.rows : min(row, plan_.rows);
    return counts()[entry] >= data()[entry].end - data()[entry].begin;
  }

 private:
  [[nodiscard]] __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  [[nodiscard]] __device__ bool scans() const {
    return Variant::Op::kIsSoftmaxFamily && Variant::may_have(kMask) && plan_.scans_mask;
  }

  __device__ static plan::Range overlap(plan::Range a, plan::Range b) {
    const int end = min(a.end, b.end);
    return {min(max(a.begin, b.begin), end), end};
  }

  // For each range, how many of the mask's bytes are not zero.
  [[nodiscard]] __device__ int* counts() const { return reinterpret_cast<int*>(data() + plan_.rows + 1); }

  __device__ void widen(int entry, plan::Range range) const {
    if (range.begin >= range.end) return;
    atomicMin(&data()[entry].begin, range.begin);
    atomicMax(&data()[entry].end, range.end);
  }

  // Widens a range to the places of `span` that have a byte of the mask set. Lanes take words in turn.
  __device__ __forceinline__ void scan(const plan::RowPosition& row, int entry, int lane, int lanes,
                                       plan::Range span) const {
    if (span.begin >= span.end) return;
    constexpr int kWordBytes = sizeof(std::uint64_t);
    constexpr std::uint64_t kLowBits = 0x7f7f7f7f7f7f7f7f;
    const plan::Staging& mask = plan_.staging[kMask];
    const bool is_uniform = mask.strides[plan::kAxis] == 0;
    const int origin = tile_.boxes[kMask].origin + plan::row_offset(mask, row);
    const int start = origin + (is_uniform ? 0 : span.begin) * mask.element_bytes;
    const int stop = origin + (is_uniform ? 1 : span.end) * mask.element_bytes;
    // The high bit of each such byte.
    const auto flags_at = [&](int at) -> std::uint64_t {
      const std::uint64_t word = *shared_at<std::uint64_t>(at);
      const std::uint64_t flags = (((word & kLowBits) + kLowBits) | word) & ~kLowBits;
      if (at >= start && at + kWordBytes <= stop) return flags;
      return flags & ~0ULL << 8 * max(start - at, 0) & ~0ULL >> 8 * max(at + kWordBytes - stop, 0);
    };
    int first = stop;
    int last = 0;
    int count = 0;
    SUMEXP_NO_UNROLL
    for (int at = (start & -kWordBytes) + lane * kWordBytes; at < stop; at += lanes * kWordBytes) {
      const std::uint64_t flags = flags_at(at);
      if (flags == 0) continue;
      first = min(first, at);
      last = at;
      count += __popcll(flags);
    }
    if (count == 0) return;
    first += (__ffsll(static_cast<long long>(flags_at(first))) - 1) / 8 - origin;
    last += (63 - __clzll(static_cast<long long>(flags_at(last)))) / 8 - origin;
    const int element_bits = __ffs(mask.element_bytes) - 1;
    widen(entry, is_uniform ? span : plan::Range{first >> element_bits, (last >> element_bits) + 1});
    atomicAdd(counts() + entry, is_uniform ? span.end - span.begin : count);
  }

  const plan::TilePlan& plan_;
  const plan::Tile& tile_;
};

}  // namespace sumexp::gpu
