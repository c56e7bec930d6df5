#pragma once

#include "rows/cuda/device/box_copy.cuh"
#include "rows/cuda/device/row_merge.cuh"
#include "rows/cuda/device/staged_row.cuh"
#include "rows/cuda/device/visible_ranges.cuh"
#include "runtime/cuda/dependent_launch.cuh"

namespace sumexp::gpu {

struct TileHeader {
  plan::Tile tiles[2];  // the block's own, and the one that it looks ahead to
  ArrivalBarrier arrivals;
  ClusterMailbox mailbox;
};
static_assert(sizeof(TileHeader) <= plan::kHeaderBytes);

// A row's single values, from shared memory if they were staged.
template <class Variant>
struct StagedValues : RowValues<Variant> {
  const plan::TilePlan& staged;
  const int* staged_origins;

  template <class Value>
  [[nodiscard]] __device__ __forceinline__ Value load(Slot slot) const {
    const bool is_staged =
        slot < plan::kStagedSlots && (Variant::kIsNarrow || (staged.staged_inputs >> slot & 1U) != 0);
    const auto* const element =
        is_staged ? shared_at<std::byte>(staged_origins[slot] + plan::row_offset(staged.staging[slot], this->position))
                  : reinterpret_cast<const std::byte*>(this->offset(slot));
    return load_as<Value>(element, staged.dtypes[slot], 0);
  }
};

// Brings each of a block's tiles into shared memory, less the spans that are hidden, and takes its results back.
template <class Variant>
class StagedTile {
 public:
  using Op = typename Variant::Op;
  using T = typename Variant::T;
  using State = ops::State<Op, T>;

  __device__ __forceinline__ explicit StagedTile(const TileArguments<T>& arguments)
      : arguments_(arguments), plan_(arguments.plan), header_(*shared_at<TileHeader>(0)) {}

  // For each tile: stages the inputs, calls `process(constants)`, and stores the result.
  template <class Process>
  __device__ __forceinline__ void run(Process&& process) {
    if (has_nothing_to_do<Op>(arguments_)) return;
    SUMEXP_NO_UNROLL
    for (;; ++turn_) {
      prepare();
      __syncthreads();
      if (!kLoops && plan_.prefetches) prefetch(tile());
      if (!plan_.rereads) await_previous_kernel();
      if (is_cluster()) ClusterMailbox::announce();
      if (turn_ == 0) await_own_start();
      process(stage_inputs());
      if (Op::kEmits && plan_.staging[kOut].bytes != 0)
        store_box(plan_.staging[kOut], plan::Box(tile().boxes[kOut]), is_last_use());
      if (!kLoops || number() >= plan_.tiles - plan_.blocks) return;
      show_writes_to_copy_engine();
      __syncthreads();
    }
  }

  [[nodiscard]] __device__ const plan::Tile& tile() const { return header_.tiles[0]; }
  [[nodiscard]] __device__ std::int64_t first_place() const {
    return std::int64_t{tile().part} * plan_.extents[plan::kAxis];
  }
  [[nodiscard]] __device__ __forceinline__ StagedValues<Variant> values_of(int row) const {
    if constexpr (Variant::kIsNarrow)
      return {{plan_, held_.origins, plan::position_of(plan_, held_.extents, row)}, plan_, origins_};
    return {{plan_, tile().origins, plan::position_of(plan_, tile().extents, row)}, plan_, origins_};
  }
  [[nodiscard]] __device__ __forceinline__ StagedRow<Variant> staged(const plan::RowPosition& row) const {
    return {plan_, origins_, row};
  }
  [[nodiscard]] __device__ __forceinline__ VisibleRanges<Variant> ranges() const { return {plan_, tile()}; }

  // Makes a lane's state its row's, in a launch that has all of the row. The whole block calls this.
  __device__ __forceinline__ void merge(State& state, const RowMerger<Op, T>& merger, bool is_warps) const {
    merger.across_lanes_and_blocks(state, header_.mailbox, turn_, is_warps);
  }

  // Whether the tile is a part of one ignored row. Then no block of its cluster merges, and all threads call this once.
  [[nodiscard]] __device__ __forceinline__ bool skips_its_row() const {
    if (!Op::kSkipsRows || !plan_.clips || plan_.rows != 1 || ranges().data()->end > 0) return false;
    if (is_cluster()) ClusterMailbox::decline();
    return true;
  }

 private:
  static constexpr bool kLoops = Variant::kKernel == plan::KernelKind::looping;
  static constexpr bool kMayClip = !Variant::kIsNarrow && (Variant::may_have(kLengths) || Op::kSkipsRows);

  [[nodiscard]] __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  [[nodiscard]] __device__ int number() const { return static_cast<int>(blockIdx.x) + turn_ * plan_.blocks; }
  [[nodiscard]] __device__ bool is_cluster() const {
    return !Variant::kIsNarrow && plan_.parts == plan::Parts::cluster;
  }

  // Whether this launch is the last to touch its data, which the cache should then evict first.
  [[nodiscard]] __device__ bool is_last_use() const { return kLoops || plan_.rereads; }
  [[nodiscard]] __device__ bool looks_ahead() const {
    return !kLoops && plan_.lookahead > 0 && number() >= plan_.first_prefetching &&
           number() < plan_.tiles - plan_.lookahead;
  }

  // Needs nothing from global memory, so it overlaps the previous kernel.
  __device__ __forceinline__ void prepare() {
    // One thread works out each slot's addresses for the whole block, and another those of the tile it looks ahead to.
    const int slot = thread() % kSlots;
    const int which = thread() / kSlots;
    if (which <= (looks_ahead() ? 1 : 0) && (slot == 0 || plan_.has(static_cast<Slot>(slot)))) {
      plan::locate(plan_, number() + which * plan_.lookahead, slot, header_.tiles[which]);
    }
    if (thread() == plan_.map.threads - 1) {
      if (is_cluster()) expect_states<State>(plan_, header_.mailbox, turn_);
      if (turn_ == 0) header_.arrivals.initialize();
    }
    if (kMayClip && plan_.clips) ranges().clear();
  }

  __device__ __forceinline__ void await_own_start() const {
    const int block = static_cast<int>(blockIdx.x);
    if (block >= plan_.staggered_end || block < plan_.staggered_begin) return;
    const auto cycles = static_cast<unsigned>(static_cast<float>(block - plan_.staggered_begin) * plan_.cycles_a_block);
    for (const auto start = static_cast<unsigned>(clock()); static_cast<unsigned>(clock()) - start < cycles;)
      __nanosleep(100);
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
  // Returns the call's constants.
  __device__ __forceinline__ ops::Constants<T> stage_inputs() {
    const int last_round = kMayClip && Op::kIsSoftmaxFamily && Variant::may_have(kMask) && plan_.scans_mask ? 1 : 0;
    const unsigned early = last_round << kMask;
    SUMEXP_NO_UNROLL
    for (int round = 0;; ++round) {
      if (kMayClip && round == last_round && plan_.clips) find_visible_ranges();
      for_each_of(tile(), round == last_round ? plan_.staged_inputs & ~early : early,
                  [&](const plan::Staging& staging, const plan::Box& box, const std::byte* data) {
                    load_box(staging, box, ranges().data(), data + staging.reach, header_.arrivals, is_last_use());
                  });
      if (round == last_round) break;
      header_.arrivals.await(0);
    }
    const ops::Constants<T> constants = call_constants<Op>(arguments_);
    hold_addresses();
    if (looks_ahead()) prefetch(header_.tiles[1]);
    header_.arrivals.await(last_round == 1 ? 1 : turn_);
    if (plan_.rereads) await_previous_kernel();
    return constants;
  }

  // Copies the tile's addresses into registers. The compiler drops those that a kernel does not use.
  __device__ __forceinline__ void hold_addresses() {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const bool is_used = Variant::may_have(static_cast<Slot>(slot));
      if (slot < plan::kStagedSlots) origins_[slot] = is_used ? tile().boxes[slot].origin : 0;
      if (Variant::kIsNarrow) held_.origins[slot] = is_used ? tile().origins[slot] : nullptr;
    }
    for (int d = 0; d < plan::kTileDims; ++d) held_.extents[d] = tile().extents[d];
  }

  // Masks and biases are mostly shared between tiles, and so in the cache already.
  __device__ __forceinline__ void prefetch(const plan::Tile& tile) const {
    for_each_of(tile, plan_.staged_inputs & ~(1U << kBias | 1U << kMask),
                [](const plan::Staging& staging, const plan::Box& box, const std::byte* /*data*/) {
                  prefetch_box(staging, box);
                });
  }

  __device__ __forceinline__ void find_visible_ranges() const {
    ranges().find([&](const plan::RowPosition& position) {
      const TileRow<Variant> row(RowValues<Variant>{plan_, tile().origins, position}, arguments_.settings,
                                 arguments_.constants);
      return row.visible_among(first_place(), tile().extents[plan::kAxis]);
    });
  }

  const TileArguments<T>& arguments_;
  const plan::TilePlan& plan_;
  TileHeader& header_;
  int turn_ = 0;
  int origins_[plan::kStagedSlots];
  struct {
    int extents[plan::kTileDims];
    std::byte* origins[kSlots];
  } held_;
};

}  // namespace sumexp::gpu
