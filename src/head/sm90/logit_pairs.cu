#include "head/sm90/logit_pairs.hpp"

#include <cuda_pipeline_primitives.h>

#include "core/layout.hpp"
#include "head/sm90/tile_rows.cuh"
#include "ops/distillation/math.hpp"
#include "rows/cuda/device/state_merge.cuh"
#include "runtime/cuda/async_copy.cuh"

namespace sumexp::gpu {
namespace {

constexpr int kPacketPlaces = 8;

// LogitPairs, as kernels take them.
struct Pairs {
  Pairs() = default;
  explicit Pairs(const LogitPairs& pairs)
      : higher(pairs.higher),
        lead(pairs.lead),
        peaks(static_cast<float2*>(pairs.peaks.data())),
        tiles(static_cast<int>(pairs.peaks.shape()[1])) {}

  // Returns what goes to `higher` and to `lead`.
  __device__ __forceinline__ static float2 encode(const ops::Place<float>& place) {
    constexpr float kLowest = -30000;
    const float p = fmaxf(place.gap[0] * place.scale, kLowest);
    const float q = fmaxf(place.gap[1] * place.scale, kLowest);
    return {fmaxf(p, q), p - q};
  }

  // Those of the thread's own row.
  __device__ __forceinline__ void write_peaks(const LogitTile& tile, const float* both) const {
    const int index = tile.first_class / plan::kTileClasses;
    if (tile.own_token() < lead.tokens && index < tiles)
      peaks[std::int64_t{tile.own_token()} * tiles + index] = {both[0], both[1]};
  }

  // The keys of a packet of places from `first` on, with the cap's slope for the gradient. The lane's next is
  // prefetched.
  __device__ __forceinline__ void decode(ops::Place<float> (&places)[kPacketPlaces], int token, int first,
                                         const FusedRows& rows, const ops::Scaling<float>& scaling) const {
    const auto load = [&](const TileOutput<Float16>& plane) {
      const auto* const address = reinterpret_cast<const uint4*>(plane.data + token * plane.pitch + first);
      if (first + 32 * kPacketPlaces < plane.classes) prefetch_line(reinterpret_cast<const std::byte*>(address + 32));
      const uint4 packet = __ldcs(address);
      return std::bit_cast<std::array<Float16, kPacketPlaces>>(packet);
    };
    const auto highers = load(higher);
    const auto leads = load(lead);
    const float2 peak = peaks[std::int64_t{token} * tiles + first / plan::kTileClasses];
    const float to_keys = ops::reciprocal(scaling.scale);
#pragma unroll
    for (int i = 0; i < kPacketPlaces; ++i) {
      const auto top = convert<float>(highers[i]);
      const auto difference = convert<float>(leads[i]);
      places[i] = {.key = fmaf(top + fminf(difference, 0), to_keys, peak.x),
                   .first = fmaf(top - fmaxf(difference, 0), to_keys, peak.y),
                   .has_exact_gaps = true,
                   .emits_half = true};
    }
    if (!rows.is_capped) return;
    const int side = rows.settings.gradient_of_first ? 1 : 0;
    const float to_logits = ops::reciprocal(scaling.gain);
#pragma unroll
    for (auto& place : places) place.cap_slope = rows.slope_at(ops::key_of(place, side) * to_logits, side);
  }

  TileOutput<Float16> higher;
  TileOutput<Float16> lead;
  float2* peaks = nullptr;
  int tiles = 0;
};

// The registers hold one tile, so p's waits for q's: a row of each thread in shared memory, and the others in scratch
// memory that is small enough to stay in the L2 cache. As a row is folded, the next is copied into its place.
struct DivergenceEpilogue {
  using Op = ops::KlDivergence;
  using State = ops::State<Op, float>;
  static constexpr int kHeads = 2;
  static constexpr int kStages = 4;
  static constexpr int kSparePackets = LogitTile::kPlaces / 4;
  static constexpr int kWaitingPackets = (kQuad - 1) * kSparePackets * kTileThreads;  // of a block
  struct Record {
    float gain;
    float scale;
    float highest_of_p;
    State state;

    [[nodiscard]] __device__ __forceinline__ ops::Scaling<float> scaling() const {
      return {gain, scale, scale * static_cast<float>(ops::kLog2E)};
    }
  };

  FusedRows rows;
  State* states;
  float4* waiting;
  Pairs pairs;

  __device__ __forceinline__ static bool skips(int /*band*/) { return false; }

  [[nodiscard]] __device__ __forceinline__ Record begin(int token) const {
    const ops::Scaling<float> scaling = rows.read(token).inputs.scaling;
    return {scaling.gain, scaling.scale, 0, State::empty()};
  }

  __device__ __forceinline__ void take(const LogitTile& tile, Record* records, int head) const {
    head == 0 ? hold(tile, records) : fold(tile, records);
    __syncwarp();
  }

  __device__ __forceinline__ void end(const Record& record, int token, int part) const {
    if (token < rows.count) states[part * rows.count + token] = record.state;
  }

 private:
  // The thread's packets of any row but its first.
  [[nodiscard]] __device__ __forceinline__ float4* waiting_row(int row) const {
    return waiting + (blockIdx.x * kWaitingPackets + (row - 1) * kSparePackets * kTileThreads + threadIdx.x);
  }

  __device__ __forceinline__ void cap_row(const LogitTile& tile, int row, int head) const {
#pragma unroll
    for (int place = 0; place < LogitTile::kPlaces; ++place) ops::cap(tile.at(row, place), rows.constants, head);
  }

  __device__ __forceinline__ void hold(const LogitTile& tile, Record* records) const {
    if (rows.constants.caps[0].inverse != 0) {
#pragma unroll
      for (int row = 0; row < kQuad; ++row) cap_row(tile, row, 0);
    }
#pragma unroll
    for (int row = 0; row < kQuad; ++row) {
      float4* const packets = row == 0 ? tile.spare : waiting_row(row);
#pragma unroll
      for (int i = 0; i < kSparePackets; ++i) {
        packets[i * kTileThreads] = {tile.at(row, 4 * i), tile.at(row, 4 * i + 1), tile.at(row, 4 * i + 2),
                                     tile.at(row, 4 * i + 3)};
      }
      const float highest = highest_in(tile, row);
      if (row == LogitTile::own_row()) records[row].highest_of_p = highest;
    }
  }

  // Unrolled, the rows would not fit the instruction cache. So each in turn moves into the registers of the first.
  __device__ __forceinline__ void fold(const LogitTile& tile, Record* records) const {
    SUMEXP_NO_UNROLL
    for (int row = 0; row < kQuad; ++row) {
      if (rows.constants.caps[1].inverse != 0) cap_row(tile, 0, 1);
      const ops::Scaling<float> scaling = records[row].scaling();
      State state = {};
      const float2 highest = {ops::finite_peak(fmaxf(records[row].highest_of_p, -FLT_MAX)),
                              ops::finite_peak(fmaxf(highest_in(tile, 0), -FLT_MAX))};
      // Folded as scores under peaks of 0, the places need no scale of their own.
#pragma unroll
      for (int box = 0; box < LogitTile::kBoxes; ++box) fold_box(tile, row, box, state, highest, scaling.slope());
      add_across_quad(state);
      state.peaks()[0] = peak_of(highest.x, scaling);
      state.peaks()[1] = peak_of(highest.y, scaling);
      state.sums()[Op::kCross] *= ops::reciprocal(scaling.scale);
      if (row == LogitTile::own_row()) {
        ops::merge(records[row].state, state, scaling);
        pairs.write_peaks(tile, state.peaks());
      }
#pragma unroll
      for (int i = 0; i < (kQuad - 1) * LogitTile::kPlaces; ++i) {
        tile.at(i / LogitTile::kPlaces, i % LogitTile::kPlaces) =
            tile.at(i / LogitTile::kPlaces + 1, i % LogitTile::kPlaces);
      }
    }
  }

  __device__ __forceinline__ void fold_box(const LogitTile& tile, int row, int box, State& state, float2 highest,
                                           float slope) const {
    constexpr ops::Scaling<float> kUnit{1, 1, static_cast<float>(ops::kLog2E)};
    constexpr int kPackets = LogitTile::kBoxPlaces / 4;
    const int offset = box * kPackets * kTileThreads;
    Box<Float16> highers;
    Box<Float16> leads;
    __pipeline_wait_prior(LogitTile::kBoxes - 1);
#pragma unroll
    for (int packet = 0; packet < kPackets; ++packet) {
      const auto of_p = std::bit_cast<std::array<float, 4>>(tile.spare[offset + packet * kTileThreads]);
      float2 codes[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float of_q = tile.at(0, box * LogitTile::kBoxPlaces + 4 * packet + i);
        ops::Place<float> place{
            .key = (of_p[i] - highest.x) * slope, .first = (of_q - highest.y) * slope, .has_exact_gaps = true};
        ops::weigh(place, state, kUnit);
        Op::fold(state.sums(), place, rows.constants);
        codes[i] = Pairs::encode(place);
      }
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        highers.set(4 * packet + i, codes[i].x, codes[i + 1].x);
        leads.set(4 * packet + i, codes[i].y, codes[i + 1].y);
      }
    }
    pairs.higher.write_box(tile, row, box, highers);
    pairs.lead.write_box(tile, row, box, leads);
    const float4* const next = waiting_row(row + 1);
#pragma unroll
    for (int i = offset; i < offset + kPackets * kTileThreads; i += kTileThreads) {
      if (row + 1 < kQuad) __pipeline_memcpy_async(tile.spare + i, next + i, sizeof(float4));
    }
    __pipeline_commit();
  }
};

// A warp takes a span of one row's pairs.
struct PairPass {
  static constexpr int kWarps = 8;
  static constexpr int kSpan = 4096;

  PairPass(const RowProblem& problem, const LogitPairs& pairs, const View& states)
      : rows(problem, pairs.lead.shape()[1]),
        pairs(pairs),
        states(states),
        spans(ceil_div(std::max(rows.classes, 1), kSpan)) {}

  [[nodiscard]] LaunchShape shape() const {
    return {static_cast<unsigned>(ceil_div<std::int64_t>(rows.count * spans, kWarps)), kWarps * 32};
  }

  // Calls `visitor(token, span)`, unless this warp lies after the last.
  template <class Visitor>
  __device__ __forceinline__ void with_span(Visitor&& visitor) const {
    const std::int64_t warp = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
    await_previous_kernel();
    if (warp < rows.count * spans) visitor(static_cast<int>(warp / spans), static_cast<int>(warp % spans));
  }

  // Calls `visitor(first, places)` for this lane's packets, weighed under the state.
  template <class State, class Visitor>
  __device__ __forceinline__ void for_each_packet(int token, int span, const State& state,
                                                  const ops::Scaling<float>& scaling, Visitor&& visitor) const {
    const int end = std::min(rows.classes, (span + 1) * kSpan);
    SUMEXP_NO_UNROLL
    for (int first = span * kSpan + LogitTile::lane() * kPacketPlaces; first < end; first += 32 * kPacketPlaces) {
      ops::Place<float> places[kPacketPlaces];
      pairs.decode(places, token, first, rows, scaling);
#pragma unroll
      for (auto& place : places) ops::weigh(place, state, scaling);
      visitor(first, places);
    }
  }

  FusedRows rows;
  Pairs pairs;
  TokenStates<float> states;
  int spans;
  void* results = nullptr;  // states or the gradient
};

// The places that complete the last packet are -inf on both sides, and add nothing.
__global__ void __launch_bounds__(PairPass::kWarps * 32, 4) fold_mixture_kernel(const __grid_constant__ PairPass pass) {
  using Op = ops::JensenShannon;
  using State = ops::State<Op, float>;
  pass.with_span([&](int token, int span) SUMEXP_INLINE_LAMBDA {
    const ops::Scaling<float> scaling = pass.rows.read(token).inputs.scaling;
    State state = Op::start(pass.states.of<Op::Prior>(token), pass.rows.constants);
    pass.for_each_packet(token, span, state, scaling, [&](int, const auto& places) SUMEXP_INLINE_LAMBDA {
#pragma unroll
      for (const auto& place : places) Op::fold(state.sums(), place, pass.rows.constants);
    });
    merge_in_warp<true>(state, scaling);
    if (LogitTile::lane() == 0) static_cast<State*>(pass.results)[span * pass.rows.count + token] = state;
  });
}

template <class Op, class Half>
__global__ void __launch_bounds__(PairPass::kWarps * 32, 4) emit_pairs_kernel(const __grid_constant__ PairPass pass) {
  pass.with_span([&](int token, int span) SUMEXP_INLINE_LAMBDA {
    const ops::RowInputs<float> inputs = pass.rows.read(token).inputs;
    const ops::State<Op, float> state = pass.states.of<Op>(token);
    const auto finished = Op::finish(state, inputs, pass.rows.constants);
    Half* const row = static_cast<Half*>(pass.results) + token * pass.pairs.higher.pitch;
    pass.for_each_packet(token, span, state, inputs.scaling, [&](int first, const auto& places) SUMEXP_INLINE_LAMBDA {
      Box<Half> box;
#pragma unroll
      for (int i = 0; i < kPacketPlaces; i += 2) {
        box.set(i, Op::emit(finished, places[i], pass.rows.constants),
                Op::emit(finished, places[i + 1], pass.rows.constants));
      }
      *reinterpret_cast<uint4*>(row + first) = {box.pairs[0], box.pairs[1], box.pairs[2], box.pairs[3]};
    });
  });
}

}  // namespace

Tensor fold_divergence(const FusedLogits& p, const FusedLogits& q, const std::optional<LogitPairs>& pairs,
                       const Context& context) {
  using Epilogue = DivergenceEpilogue;
  const MatmulLaunch launch(p, &q, context);
  const Tensor parts = launch.part_states(Epilogue::State::kFields);
  const Tensor waiting =
      scratch(std::int64_t{4} * launch.blocks() * Epilogue::kWaitingPackets, DType::float32, parts.device(), context);
  const Epilogue epilogue{FusedRows(p.rows, p.weight.shape()[0]), static_cast<Epilogue::State*>(parts.data()),
                          static_cast<float4*>(waiting.data()), pairs ? Pairs(*pairs) : Pairs()};
  p.hidden.dtype() == DType::float16 ? launch.run<Float16>(epilogue) : launch.run<BFloat16>(epilogue);
  return parts;
}

Tensor fold_mixture(const RowProblem& rows, const LogitPairs& pairs, const View& prior, const Context& context) {
  const DeviceGuard guard(prior.device());
  PairPass pass(rows, pairs, prior);
  Tensor parts = empty({pass.spans, pass.rows.count, ops::State<ops::JensenShannon, float>::kFields}, DType::float32,
                       prior.device(), context);
  pass.results = parts.data();
  launch(fold_mixture_kernel, pass, pass.shape(), limits_of(prior.device(), context), context.stream);
  return parts;
}

void emit_from_pairs(const RowProblem& rows, const LogitPairs& pairs, const View& states, const View& gradient,
                     const Context& context) {
  const DeviceGuard guard(gradient.device());
  note_use({pairs.peaks.data(), states.data(), gradient.data()}, context.stream);
  PairPass pass(rows, pairs, states);
  pass.results = gradient.data();
  const auto kernel_for = [&]<class Op>(Op) {
    return gradient.dtype() == DType::float16 ? emit_pairs_kernel<Op, Float16> : emit_pairs_kernel<Op, BFloat16>;
  };
  launch(rows.op == RowOp::kl_divergence ? kernel_for(ops::KlDivergence{}) : kernel_for(ops::JensenShannon{}), pass,
         pass.shape(), limits_of(gradient.device(), context), context.stream);
}

}  // namespace sumexp::gpu
