#pragma once

// clang-format off: CuTe must come first
#include <cute/tensor.hpp>
// clang-format on
#include <cutlass/arch/reg_reconfig.h>

#include <cutlass/gemm/collective/collective_builder.hpp>

#include "head/plan/tile_schedule.hpp"
#include "head/sm90/fused_matmul.hpp"
#include "rows/cuda/rows.hpp"
#include "runtime/cuda/dependent_launch.cuh"
#include "runtime/cuda/memory.hpp"
#include "runtime/cuda/runtime.hpp"
#include "runtime/cuda/shared_memory.cuh"
#include "sumexp/storage.hpp"

// A persistent matmul around CUTLASS's main loop. One warp loads. Two warpgroups take tiles in turn, so that each runs
// its epilogue while the other has the tensor cores. An epilogue is a struct with:
//
//   kHeads                      how many heads' tiles of the same tokens and classes it takes in one turn
//   kStages, kSparePackets      the shared memory of the main loop, and that of each thread for the epilogue
//   Record                      what the thread that owns a row keeps of it, in shared memory
//   skips(band)                 whether a band of tokens is left out
//   begin(token) -> Record      before a run of tiles
//   take(tile, records, head)   for each tile, with the records of the thread's four rows
//   end(record, token, part)    after the run
namespace sumexp::gpu {

inline constexpr int kGroupThreads = 128;
inline constexpr int kTileThreads = plan::kTileGroups * kGroupThreads;
inline constexpr int kQuad = 4;  // threads share each row of a tile, and each of them has as many rows

template <class Half>
using Element = std::conditional_t<std::is_same_v<Half, Float16>, cutlass::half_t, cutlass::bfloat16_t>;

template <class Half, int kStages>
using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Element<Half>, cutlass::layout::RowMajor, 8, Element<Half>,
    cutlass::layout::ColumnMajor, 8, float,
    cute::Shape<cute::Int<plan::kTileTokens>, cute::Int<plan::kTileClasses>, cute::_64>,
    cute::Shape<cute::Int<plan::kClusterBlocks>, cute::_1, cute::_1>, cutlass::gemm::collective::StageCount<kStages>,
    cutlass::gemm::KernelTmaWarpSpecializedPingpong>::CollectiveOp;

// Through this a warp turns 8 rows of 128 bytes from the accumulators' order into memory's.
struct Staging {
  // Each row has its packets in another order, so that a column of them lies in different banks.
  __device__ __forceinline__ uint4& at(int row, int packet) { return packets[row][packet ^ row]; }

  uint4 packets[8][8];
};

// A thread's share of a tile of logits: 4 rows, and of each the same 2 adjacent places in every 8.
struct LogitTile {
  static constexpr int kPlaces = plan::kTileClasses / kQuad;  // of a row
  static constexpr int kBoxPlaces = 16;                       // of those that pass through the staging at once
  static constexpr int kBoxes = kPlaces / kBoxPlaces;

  float* accumulators;
  int first_token;  // of the warp
  int first_class;  // of the tile
  Staging& staging;
  float4* spare;  // the thread's packets, which lie kTileThreads apart

  [[nodiscard]] __device__ __forceinline__ float& at(int row, int place) const {
    return accumulators[row / 2 * 2 * kPlaces + place / 2 * 4 + row % 2 * 2 + place % 2];
  }
  __device__ __forceinline__ static int lane() { return static_cast<int>(threadIdx.x) % 32; }
  __device__ __forceinline__ static int own_row() { return lane() % kQuad; }
  // How far a row's token lies after that of the thread's first row, and a place's class after its first place's.
  __device__ __forceinline__ static constexpr int token_offset(int row) { return row / 2 * 64 + row % 2 * 8; }
  __device__ __forceinline__ static constexpr int class_offset(int place) { return place / 2 * 8 + place % 2; }
  [[nodiscard]] __device__ __forceinline__ int own_token() const {
    return first_token + lane() / kQuad + token_offset(own_row());
  }
  [[nodiscard]] __device__ __forceinline__ int own_first_class() const { return first_class + lane() % kQuad * 2; }
};

// The two matrices and the bias of some logits.
template <class Loop>
struct LogitOperands {
  explicit LogitOperands(const FusedLogits& logits)
      : tokens(static_cast<int>(logits.hidden.shape()[0])),
        classes(static_cast<int>(logits.weight.shape()[0])),
        width(static_cast<int>(logits.weight.shape()[1])),
        bias(logits.bias ? static_cast<const float*>(logits.bias->data()) : nullptr) {
    const auto data = [](const View& matrix) { return static_cast<const typename Loop::ElementA*>(matrix.data()); };
    const auto strides = [](const View& matrix) { return typename Loop::StrideA(matrix.strides()[0], {}, 0); };
    copies = Loop::to_underlying_arguments(
        shape(), {data(logits.hidden), strides(logits.hidden), data(logits.weight), strides(logits.weight)}, nullptr);
  }

  [[nodiscard]] SUMEXP_INLINE auto shape() const { return cute::make_shape(tokens, classes, width, 1); }
  [[nodiscard]] SUMEXP_INLINE int depth() const { return (width + 63) / 64; }

  // Adds the bias, and makes the places after the last class -inf.
  __device__ __forceinline__ void complete(const LogitTile& tile) const {
    if (bias == nullptr && tile.first_class + plan::kTileClasses <= classes) return;
#pragma unroll
    for (int place = 0; place < LogitTile::kPlaces; ++place) {
      const int own = tile.own_first_class() + LogitTile::class_offset(place);
      const float term = own >= classes ? -INFINITY : bias != nullptr ? __ldg(bias + own) : 0;
#pragma unroll
      for (int row = 0; row < kQuad; ++row) tile.at(row, place) += term;
    }
  }

  typename Loop::Params copies;
  int tokens;
  int classes;
  int width;
  const float* bias;
};

template <class Half, class Epilogue>
struct FusedMatmul {
  using Loop = Mainloop<Half, Epilogue::kStages>;
  using Pipeline = typename Loop::MainloopPipeline;
  using Turns = cutlass::OrderedSequenceBarrier<1, plan::kTileGroups>;
  static constexpr int kThreads = (plan::kTileGroups + 1) * kGroupThreads;

  struct Shared {
    typename Loop::TensorStorage tiles;
    typename Loop::PipelineStorage pipeline;
    typename Turns::SharedStorage turns;
    Staging staging[kTileThreads / 32];
    std::array<float4, Epilogue::kSparePackets * kTileThreads> spare;
    typename Epilogue::Record records[kTileThreads];
  };

  std::array<LogitOperands<Loop>, Epilogue::kHeads> heads;
  plan::TileSchedule schedule;
  Epilogue epilogue;

  // The stages that a warpgroup uses up in one turn.
  [[nodiscard]] __device__ __forceinline__ int turn_depth() const {
    return heads.front().depth() + (Epilogue::kHeads == 2 ? heads.back().depth() : 0);
  }

  // Calls `visitor(run, tile)`, with this block's tile of the run's tokens.
  template <class Visitor>
  __device__ __forceinline__ void for_each_run(Visitor&& visitor) const {
    const auto block = static_cast<int>(blockIdx.x);
    SUMEXP_NO_UNROLL
    for (int index = block / plan::kClusterBlocks; index < schedule.runs(); index += schedule.clusters) {
      const plan::TileRun run = schedule.run(index);
      if (!epilogue.skips(run.band)) visitor(run, run.band * plan::kClusterBlocks + block % plan::kClusterBlocks);
    }
  }

  __device__ __forceinline__ void load(Shared& shared, Pipeline& pipeline) const {
    Loop loop;
    auto stage = cutlass::make_producer_start_state<Pipeline>();
    for_each_run([&](const plan::TileRun& run, int token_tile) SUMEXP_INLINE_LAMBDA {
      constexpr int kEach = Epilogue::kHeads * plan::kTileGroups;
      SUMEXP_NO_UNROLL
      for (int index = run.first_step * kEach; index < run.end_step * kEach; ++index) {
        const LogitOperands<Loop>& head = heads[index % Epilogue::kHeads];
        const int tile = index / Epilogue::kHeads;
        const int depth = head.depth();
        loop.load(head.copies, pipeline, stage, loop.load_init(head.shape(), head.copies),
                  cute::make_coord(token_tile, tile, cute::_, 0), cute::make_coord_iterator(depth), depth, 0,
                  cute::block_rank_in_cluster(), shared.tiles);
        stage.advance(depth);
      }
    });
    loop.load_tail(pipeline, stage);
  }

  __device__ __forceinline__ void multiply(Shared& shared, Pipeline& pipeline, Turns& turns, int group) const {
    Loop loop;
    const int thread = static_cast<int>(threadIdx.x) % kGroupThreads;
    auto* const records = &shared.records[threadIdx.x / kQuad * kQuad];
    typename Loop::PipelineState stage;
    stage.advance(group * turn_depth());
    for_each_run([&](const plan::TileRun& run, int token_tile) SUMEXP_INLINE_LAMBDA {
      LogitTile tile{nullptr, token_tile * plan::kTileTokens + thread / 32 * 16, 0, shared.staging[threadIdx.x / 32],
                     shared.spare.data() + threadIdx.x};
      __syncwarp();
      records[LogitTile::own_row()] = epilogue.begin(tile.own_token());
      __syncwarp();
      SUMEXP_NO_UNROLL
      for (int step = run.first_step; step < run.end_step; ++step) {
#pragma unroll
        for (int index = 0; index < Epilogue::kHeads; ++index) {
          const LogitOperands<Loop>& head = heads[index];
          auto sums =
              cute::partition_fragment_C(typename Loop::TiledMma{}, cute::take<0, 2>(typename Loop::TileShape{}));
          if (index == 0) turns.wait();
          loop.mma(pipeline, stage, sums, head.depth(), thread, shared.tiles, head.copies);
          if (index + 1 == Epilogue::kHeads) turns.arrive();
          loop.mma_tail(pipeline, stage, head.depth());
          cute::warpgroup_fence_operand(sums);
          stage.advance(index + 1 == Epilogue::kHeads ? head.depth() + turn_depth() : head.depth());
          tile.accumulators = sums.data();
          tile.first_class = step * plan::kStepClasses + group * plan::kTileClasses;
          head.complete(tile);
          epilogue.take(tile, records, index);
        }
      }
      epilogue.end(records[LogitTile::own_row()], tile.own_token(), run.span * plan::kTileGroups + group);
    });
  }
};

template <class Matmul>
__global__ void __launch_bounds__(Matmul::kThreads, 1) fused_matmul_kernel(const __grid_constant__ Matmul matmul) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using Pipeline = typename Matmul::Pipeline;
  auto& shared = *shared_at<typename Matmul::Shared>(0);
  const int group = cutlass::canonical_warp_group_idx();
  const bool multiplies = group < plan::kTileGroups;
  const bool loads = cutlass::canonical_warp_idx_sync() == kTileThreads / 32;

  typename Pipeline::Params role;
  if (loads) role.role = Pipeline::ThreadCategory::Producer;
  if (multiplies) role.role = Pipeline::ThreadCategory::Consumer;
  role.is_leader = threadIdx.x % kGroupThreads == 0;
  role.num_consumers = kGroupThreads;
  role.transaction_bytes = Matmul::Loop::TmaTransactionBytes;
  Pipeline pipeline(shared.pipeline, role, typename Matmul::Loop::DispatchPolicy::ClusterShape{});
  typename Matmul::Turns turns(shared.turns, {static_cast<unsigned>(group), kGroupThreads});
  cute::cluster_sync();
  await_previous_kernel();

  // The accumulators need the registers that loading does not.
  if (multiplies) {
    cutlass::arch::warpgroup_reg_alloc<240>();
    matmul.multiply(shared, pipeline, turns, group);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (loads) matmul.load(shared, pipeline);
  }
#endif
}

// Queues a fused matmul over one head or two, and keeps their device current until then.
class MatmulLaunch {
 public:
  MatmulLaunch(const FusedLogits& first, const FusedLogits* second, const Context& context)
      : first_(first),
        second_(second),
        context_(context),
        guard_(first.hidden.device()),
        limits_(limits_of(first.hidden.device(), context)),
        schedule_(
            plan::schedule_tiles(first.hidden.shape()[0], first.weight.shape()[0],
                                 2 * (first.weight.shape()[1] + (second != nullptr ? second->weight.shape()[1] : 0)),
                                 limits_.multiprocessors, limits_.l2_bytes)) {}

  [[nodiscard]] int blocks() const { return schedule_.clusters * plan::kClusterBlocks; }
  // For an epilogue that leaves a state for each part of a row.
  [[nodiscard]] Tensor part_states(int fields) const {
    return empty({schedule_.parts(), first_.hidden.shape()[0], fields}, DType::float32, first_.hidden.device(),
                 context_);
  }

  template <class Half, class Epilogue>
  void run(const Epilogue& epilogue) const {
    using Matmul = FusedMatmul<Half, Epilogue>;
    static_assert(sizeof(typename Matmul::Shared) <= 227 << 10);
    const auto operands_of = [&](const FusedLogits& logits) {
      note_use({logits.hidden.data(), logits.weight.data()}, context_.stream);
      return LogitOperands<typename Matmul::Loop>(logits);
    };
    const auto heads = [&] {
      if constexpr (Epilogue::kHeads == 1) {
        return std::array{operands_of(first_)};
      } else {
        return std::array{operands_of(first_), operands_of(*second_)};
      }
    };
    note_use(first_.rows, context_.stream);
    launch(fused_matmul_kernel<Matmul>, Matmul{heads(), schedule_, epilogue},
           {static_cast<unsigned>(blocks()), Matmul::kThreads, sizeof(typename Matmul::Shared), plan::kClusterBlocks},
           limits_, context_.stream);
  }

 private:
  const FusedLogits& first_;
  const FusedLogits* second_;
  const Context& context_;
  DeviceGuard guard_;
  plan::DeviceLimits limits_;
  plan::TileSchedule schedule_;
};

}  // namespace sumexp::gpu
