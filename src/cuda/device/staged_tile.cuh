#pragma once

#include <climits>

#include "cuda/device/box_copy.cuh"
#include "cuda/device/dependent_launch.cuh"
#include "cuda/device/row_merge.cuh"
#include "cuda/device/staged_row.cuh"

namespace sumexp::gpu {

struct TileHeader {
  plan::Tile tiles[2];  // the block's own, and the one that it looks ahead to
  ArrivalBarrier arrivals;
  ClusterMailbox mailbox;
};
static_assert(sizeof(TileHeader) <= plan::kHeaderBytes);

// Brings a block's tile into shared memory, less the spans that are hidden, and takes its results back.
template <class Variant>
class StagedTile {
 public:
  using Op = typename Variant::Op;
  using T = typename Variant::T;

  __device__ __forceinline__ explicit StagedTile(const TileArguments<T>& arguments)
      : arguments_(arguments), plan_(arguments.plan), header_(*shared_at<TileHeader>(0)) {}

  // Calls `process(constants)` in between.
  template <class Process>
  __device__ __forceinline__ void run(Process&& process) {
    if (has_nothing_to_do<Op>(arguments_)) return;
    prepare();
    __syncthreads();
    if (!plan_.rereads) {
      if (plan_.prefetches) prefetch(tile());
      await_previous_kernel();
    }
    if (plan_.parts == plan::Parts::cluster) ClusterMailbox::announce();
    const ops::Constants<T> constants = call_constants<Op>(arguments_);
#pragma unroll
    for (int slot = 0; slot < kPlaceSlots; ++slot) {
      origins_[slot] =
          Variant::may_have(static_cast<Slot>(slot)) ? shared_address(shared_at<void>(tile().boxes[slot].origin)) : 0;
    }
    stage_inputs();
    if (plan_.rereads) await_previous_kernel();
    process(constants);
    if (Op::kEmits && plan_.staging[kOut].bytes != 0)
      store_box(plan_.staging[kOut], plan::Box(tile().boxes[kOut]), plan_.rereads);
  }

  [[nodiscard]] __device__ const plan::Tile& tile() const { return header_.tiles[0]; }
  [[nodiscard]] __device__ ClusterMailbox& mailbox() const { return header_.mailbox; }
  [[nodiscard]] __device__ std::int64_t first_place() const {
    return std::int64_t{tile().part} * plan_.extents[plan::kAxis];
  }
  [[nodiscard]] __device__ __forceinline__ RowValues<Variant> values_of(int row) const {
    return {plan_, tile().origins, plan::position_of(plan_, tile().extents, row), 0, tile().boxes};
  }
  [[nodiscard]] __device__ __forceinline__ StagedRow<Variant> staged(const plan::RowPosition& row) const {
    return {plan_, origins_, row};
  }

  // Of a row's first `kept` places, those that were staged.
  [[nodiscard]] __device__ __forceinline__ plan::Range staged_range(int row, int kept) const {
    if (!Variant::may_have(kMask) || !plan_.scans_mask || kept == 0) return {0, kept};
    const plan::Range range = ranges()[row * plan_.range_stride];
    const int end = min(kept, range.end);
    return {min(range.begin, end), end};
  }

 private:
  static constexpr bool kMayClip = Variant::may_have(kLengths);

  [[nodiscard]] __device__ plan::Range* ranges() const { return shared_at<plan::Range>(plan_.ranges_offset); }
  [[nodiscard]] __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  // Needs nothing from global memory, so it overlaps the previous kernel.
  __device__ __forceinline__ void prepare() {
    locate_tiles(plan_, header_.tiles);
    if (thread() == plan_.map.threads - 1) {
      RowMerger<Op, T>::prepare(plan_, header_.mailbox);
      header_.arrivals.initialize();
    }
    if (kMayClip && plan_.clips) {
      SUMEXP_NO_UNROLL
      for (int row = thread(); row <= plan_.rows; row += plan_.map.threads) ranges()[row] = {INT_MAX, 0};
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_of(const plan::Tile& tile, unsigned slots, Body&& body) const {
    SUMEXP_NO_UNROLL
    for (; slots != 0; slots &= slots - 1) {
      const int slot = __ffs(static_cast<int>(slots)) - 1;
      const plan::Box box = tile.boxes[slot];
      body(plan_.staging[slot], box, plan_.data[slot]);
    }
  }

  // A mask that may hide whole spans comes in a round of its own, so that the other inputs can skip them.
  __device__ __forceinline__ void stage_inputs() {
    const int last_round = Variant::may_have(kMask) && plan_.scans_mask ? 1 : 0;
    const unsigned early = last_round << kMask;
    SUMEXP_NO_UNROLL
    for (int round = 0; round <= last_round; ++round) {
      if (kMayClip && round == last_round && plan_.clips) find_visible_ranges();
      for_each_of(tile(), round == last_round ? plan_.staged_inputs & ~early : early,
                  [&](const plan::Staging& staging, const plan::Box& box, const std::byte* data) {
                    load_box(staging, box, ranges(), data + staging.reach, header_.arrivals, plan_.rereads);
                  });
      if (looks_ahead(plan_)) prefetch(header_.tiles[1]);
      header_.arrivals.await(round);
    }
  }

  // Masks and biases are mostly shared between tiles, and so in the cache already.
  __device__ __forceinline__ void prefetch(const plan::Tile& tile) const {
    for_each_of(tile, plan_.staged_inputs & ~(1U << kBias | 1U << kMask),
                [](const plan::Staging& staging, const plan::Box& box, const std::byte* /*data*/) {
                  prefetch_box(staging, box);
                });
  }

  __device__ static void widen(plan::Range& range, plan::Range other) {
    if (other.begin >= other.end) return;
    atomicMin(&range.begin, other.begin);
    atomicMax(&range.end, other.end);
  }

  // Of every `lanes`-th place below `end`, those from the first that the mask keeps to the last.
  [[nodiscard]] __device__ __forceinline__ plan::Range kept_by_mask(const plan::RowPosition& row, int lane, int lanes,
                                                                    int end) const {
    int first = lane;
    int last = lane + ((end - 1 - lane) & -lanes);
    Variant::template visit_storage<kMask>(plan_, [&]<class Word>(Word) {
      const auto hides = [&](int place) {
        bool is_hidden = false;
        staged(row).template fetch<Word, 1, false>(
            kMask, place, [&](int, Word word) { is_hidden = mask_hides(word, plan_.dtypes[kMask]); });
        return is_hidden;
      };
      while (last >= first && hides(last)) last -= lanes;
      while (first < last && hides(first)) first += lanes;
    });
    return {first, last + 1};
  }

  __device__ __forceinline__ void find_visible_ranges() {
    const int places = tile().extents[plan::kAxis];
    plan::Range common{0, places};
    const bool scans = Variant::may_have(kMask) && plan_.scans_mask;
    if (scans && plan_.shares_mask) {
      widen(ranges()[plan_.rows], kept_by_mask({}, thread(), plan_.map.threads, places));
      __syncthreads();
      common = ranges()[plan_.rows];
    }
    // A row takes all its lanes to scan a mask of its own, and otherwise one thread.
    const bool scans_rows = scans && !plan_.shares_mask;
    const int step = scans_rows ? plan_.map.slots() : plan_.map.threads;
    SUMEXP_NO_UNROLL
    for (int row = scans_rows ? plan_.map.slot_of(thread()) : thread(); row < plan_.rows; row += step) {
      const TileRow<Variant> tile_row(values_of(row), arguments_.settings, arguments_.constants);
      plan::Range range{common.begin, min(common.end, tile_row.places_kept(first_place(), places))};
      if (scans_rows)
        range = kept_by_mask(tile_row.values.position, plan_.map.lane_of(thread()), plan_.map.lanes(), range.end);
      widen(ranges()[row * plan_.range_stride], range);
    }
    __syncthreads();
  }

  const TileArguments<T>& arguments_;
  const plan::TilePlan& plan_;
  TileHeader& header_;
  unsigned origins_[kPlaceSlots];
};

}  // namespace sumexp::gpu
