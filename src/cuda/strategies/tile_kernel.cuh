#pragma once

#include <climits>

#include "cuda/device/dependent_launch.cuh"
#include "cuda/device/lane.cuh"
#include "cuda/device/row_merge.cuh"

// The one kernel behind every row strategy. plan/tile_plan.hpp says what it does with a tile.
namespace sumexp::gpu {

struct TileHeader {
  plan::Tile tile;
  ArrivalBarrier arrivals;
  ClusterMailbox mailbox;
};
static_assert(sizeof(TileHeader) <= plan::kHeaderBytes);

template <class Variant>
class TileBlock {
 public:
  using Op = typename Variant::Op;
  using T = typename Variant::T;
  using State = ops::State<Op, T>;

  __device__ __forceinline__ explicit TileBlock(const TileArguments<T>& arguments)
      : arguments_(arguments),
        plan_(arguments.plan),
        header_(*shared_at<TileHeader>(0)),
        lane_(plan_.map.lane_of(static_cast<int>(threadIdx.x))),
        slot_(plan_.map.slot_of(static_cast<int>(threadIdx.x))) {}

  __device__ __forceinline__ void run() {
    prepare();
    await_previous_kernel();
    if (Op::kHasTarget && arguments_.settings.skip_if_unit_upstream &&
        load_as<T>(plan_.data[kUpstream], plan_.dtypes[kUpstream], 0) == arguments_.settings.unit_upstream) {
      return;
    }
    __syncthreads();
    if (plan_.parts == plan::Parts::cluster) ClusterMailbox::announce();
    ops::Constants<T> constants = arguments_.constants;
    if constexpr (Op::kHasUpstream) constants.factor = ops::divided_factor(constants.factor, arguments_.settings);
    stage_inputs();

    int origins[kPlaceSlots];
    read_origins(origins);
    SUMEXP_NO_UNROLL
    for (int first_row = 0; first_row < plan_.rows; first_row += plan_.map.slots()) {
      process_row(first_row + slot_, origins, constants);
    }
    if (emits()) store_box(plan_.staging[kOut], plan::Box(header_.tile.boxes[kOut]));
  }

 private:
  static constexpr bool kMayClip = Variant::may_have(kLengths);

  [[nodiscard]] __device__ bool emits() const { return Op::kEmits && plan_.staging[kOut].bytes != 0; }
  [[nodiscard]] __device__ int parts() const { return plan_.grid[plan::kAxis].divisor(); }
  [[nodiscard]] __device__ plan::Range* ranges() const { return shared_at<plan::Range>(plan_.ranges_offset); }
  [[nodiscard]] __device__ std::int64_t first_place() const {
    return static_cast<std::int64_t>(header_.tile.part) * plan_.extents[plan::kAxis];
  }

  // Needs nothing from global memory, so it overlaps the previous kernel.
  __device__ __forceinline__ void prepare() {
    const int thread = static_cast<int>(threadIdx.x);
    locate_tile(plan_, header_.tile);
    if (thread == plan_.map.threads - 1) {
      if (plan_.parts == plan::Parts::cluster) header_.mailbox.expect(parts() * plan_.map.slots() * sizeof(State));
      header_.arrivals.initialize();
    }
    if (kMayClip && plan_.clips) {
      SUMEXP_NO_UNROLL
      for (int row = thread; row < plan_.rows; row += plan_.map.threads) ranges()[row] = {INT_MAX, 0};
    }
  }

  __device__ __forceinline__ void read_origins(int (&origins)[kPlaceSlots]) const {
#pragma unroll
    for (int slot = 0; slot < kPlaceSlots; ++slot) {
      origins[slot] = Variant::may_have(static_cast<Slot>(slot)) ? header_.tile.boxes[slot].origin : 0;
    }
  }

  // A mask that may hide whole spans comes in a round of its own, so that the other inputs can skip them.
  __device__ __forceinline__ void stage_inputs() {
    const bool mask_first = kMayClip && plan_.scans_mask;
    const unsigned early = mask_first ? 1U << kMask : 0;
    SUMEXP_NO_UNROLL
    for (int round = 0; round <= (mask_first ? 1 : 0); ++round) {
      const bool is_last = round == (mask_first ? 1 : 0);
      if (kMayClip && is_last && plan_.clips) find_visible_ranges();
      SUMEXP_NO_UNROLL
      for (unsigned slots = is_last ? plan_.staged_inputs & ~early : early; slots != 0; slots &= slots - 1) {
        const int slot = __ffs(static_cast<int>(slots)) - 1;
        header_.arrivals.start_loading(plan_.staging[slot], plan::Box(header_.tile.boxes[slot]), ranges());
      }
      header_.arrivals.await(round);
    }
  }

  // The tile's places of a row that come before its length.
  [[nodiscard]] __device__ __forceinline__ int places_below(const ops::RowExtent& extent) const {
    const int places = header_.tile.extents[plan::kAxis];
    if constexpr (!kMayClip) return extent.ignored ? 0 : places;
    return static_cast<int>(max(min(extent.length - first_place(), std::int64_t{places}), std::int64_t{0}));
  }

  __device__ __forceinline__ void find_visible_ranges() {
    int origins[kPlaceSlots];
    read_origins(origins);
    SUMEXP_NO_UNROLL
    for (int row = slot_; row < plan_.rows && (plan_.scans_mask || lane_ == 0); row += plan_.map.slots()) {
      const RowValues<Variant> values{plan_, header_.tile.origins, plan::position_of(plan_, header_.tile.extents, row)};
      if (!values.position.exists) continue;
      plan::Range range{0, places_below(ops::read_extent(values, arguments_.settings))};
      if (plan_.scans_mask) {
        range = Lane<Variant>(arguments_, origins, values.position, lane_, range, -1, arguments_.constants.scaling)
                    .kept_by_mask();
      }
      if (range.end == 0) continue;
      atomicMin(&ranges()[row * plan_.range_stride].begin, range.begin);
      atomicMax(&ranges()[row * plan_.range_stride].end, range.end);
    }
    __syncthreads();
  }

  // Threads without a row go through it too, for the sake of the barriers and shuffles.
  __device__ __forceinline__ void process_row(int row, const int (&origins)[kPlaceSlots],
                                              const ops::Constants<T>& constants) {
    const plan::Tile& tile = header_.tile;
    const RowValues<Variant> values{plan_, tile.origins, plan::position_of(plan_, tile.extents, row)};
    const bool exists = values.position.exists;
    const ops::RowExtent extent = ops::read_extent(values, arguments_.settings);
    const ops::RowInputs<T> inputs = ops::read_inputs(values, extent, arguments_.settings, constants);
    plan::Range visible{0, exists ? places_below(extent) : 0};
    if (kMayClip && plan_.clips && exists) {
      const plan::Range staged = ranges()[row * plan_.range_stride];
      visible.end = min(visible.end, staged.end);
      visible.begin = min(staged.begin, visible.end);
    }
    const std::int64_t target = extent.target - first_place();
    const Lane<Variant> lane(arguments_, origins, values.position, lane_, visible,
                             target >= 0 && target < visible.end ? static_cast<int>(target) : -1, inputs.scaling);

    const RowMerger<Op, T> merger(plan_.map, lane_, slot_, inputs.scaling);
    State state;
    if (plan_.has(kStatesIn)) {
      const int count = plan_.parts == plan::Parts::of_states ? tile.extents[plan::kAxis] : plan_.states_in;
      state = merger.gather(count, lane_, plan_.map.lanes(),
                            [&](int i) { return *reinterpret_cast<const State*>(values.address(kStatesIn, i)); });
    } else {
      state = lane.fold();
    }
    State* const exchange = shared_at<State>(plan_.states_offset);
    merger.across_lanes(state, exchange);
    if (plan_.parts == plan::Parts::cluster) merger.across_cluster(state, parts(), exchange, header_.mailbox);
    if constexpr (Op::kPicks) __syncwarp();  // another lane may emit over the place that the first one picked
    if (!exists) return;

    if (plan_.has(kStatesOut)) {
      if (lane_ == 0 && (plan_.parts != plan::Parts::cluster || tile.part == 0)) {
        *reinterpret_cast<State*>(values.address(kStatesOut)) = state;
      }
      return;
    }
    const auto finished = Op::finish(state, inputs, constants);
    if constexpr (Op::kResults > 0) {
#pragma unroll
      for (int i = 0; i < Op::kResults; ++i) {
        const auto slot = static_cast<Slot>(kResult + i);
        if (lane_ != 0 || tile.part != 0 || !plan_.has(slot)) continue;
        store_floating(values.address(slot), plan_.dtypes[slot], 0, extent.ignored ? T(0) : finished.results[i]);
      }
    }
    if constexpr (Op::kEmits) {
      if (emits()) lane.emit(finished, state, tile.extents[plan::kAxis]);
    }
  }

  const TileArguments<T>& arguments_;
  const plan::TilePlan& plan_;
  TileHeader& header_;
  int lane_;
  int slot_;
};

// Blocks of the largest size that a multiprocessor should hold, which sets the registers a thread may use.
template <class Variant>
inline constexpr int kResidentBlocks = sizeof(typename Variant::T) == 8 ? 1 : 2;

template <class Variant>
__global__ void __launch_bounds__(plan::kMaxThreads, kResidentBlocks<Variant>)
    tile_kernel(const __grid_constant__ TileArguments<typename Variant::T> arguments) {
  TileBlock<Variant>(arguments).run();
}

}  // namespace sumexp::gpu
