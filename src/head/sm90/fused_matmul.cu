#include "core/layout.hpp"
#include "head/sm90/epilogues.cuh"
#include "ops/cross_entropy/math.hpp"
#include "ops/token_logprobs/math.hpp"

namespace sumexp::gpu {
namespace {

// Calls `visitor(Op{}, Half{})`. The moments are only folded.
template <bool kFolds, class Visitor>
void visit_kernel(RowOp op, DType dtype, Visitor&& visitor) {
  const auto with_op = [&](auto half) {
    if (op == RowOp::cross_entropy) return visitor(ops::CrossEntropy{}, half);
    if constexpr (kFolds) {
      if (op == RowOp::token_moments) return visitor(ops::TokenMoments{}, half);
    }
    op == RowOp::token_entropy ? visitor(ops::TokenEntropy{}, half) : visitor(ops::SoftCrossEntropy{}, half);
  };
  dtype == DType::float16 ? with_op(Float16{}) : with_op(BFloat16{});
}

FusedRows rows_of(const FusedLogits& logits) { return {logits.rows, logits.weight.shape()[0]}; }

void emit(const FusedLogits& logits, RowOp op, const View& states, const View& gradient, const bool* wanted_bands,
          const Context& context) {
  const MatmulLaunch launch(logits, nullptr, context);
  note_use({states.data(), gradient.data()}, context.stream);
  visit_kernel<false>(op, gradient.dtype(), [&]<class Op, class Half>(Op, Half) {
    const EmitEpilogue<Op, Half> epilogue{
        {}, rows_of(logits), TokenStates<float>(states), TileOutput<Half>(gradient), wanted_bands};
    launch.run<Half>(epilogue);
  });
}

struct Factoring {
  FusedRows rows;
  TokenStates<float> states;
  TokenStates<float> references;
  TileOutput<BFloat16> exponentials;
  float* factors;
  bool* unfit_bands;
};

// A block takes a band. If any of its rows leaves the range in which the factor and the exponentials keep their
// precision, the band is marked, to be multiplied again for the gradient itself.
__global__ void __launch_bounds__(plan::kBandTokens) factor_kernel(const __grid_constant__ Factoring factoring) {
  using Op = ops::CrossEntropy;
  constexpr float kMostLead = 72;  // of the peak over the reference, in powers of two
  constexpr float kWidestFactor = 0x1p90F;
  const auto& [rows, states, references, exponentials, factors, unfit_bands] = factoring;
  const auto token = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  await_previous_kernel();

  const auto [inputs, target, is_counted] = rows.read(token);
  float factor = 0;
  bool fits = true;
  if (is_counted) {
    const auto state = states.of<Op>(token);
    const auto finished = Op::finish(state, inputs, rows.constants);
    const float lead = (state.peaks()[0] - references.of<Op>(token).peaks()[0]) * inputs.scaling.scale_log2;
    factor = finished.weight_factor * ops::exp2(kReferenceShift - lead);
    fits = lead <= kMostLead && isfinite(ops::SplitTotal::total(state.sums())) && fabsf(factor) < kWidestFactor &&
           (fabsf(factor) > 1 / kWidestFactor || inputs.upstream == 0);
    if (fits && factor != 0 && target >= 0) {
      ops::Place<float> place{state.sums()[ops::kPickedSum]};
      place.is_target = true;
      if (rows.is_capped) place.cap_slope = rows.slope_at(place.key / inputs.scaling.gain);
      ops::weigh(place, state, inputs.scaling);
      const float gradient = Op::emit(finished, place, rows.constants);
      const auto stored = convert<BFloat16>(gradient / factor);
      exponentials.data[token * exponentials.pitch + target] = stored;
      // The target has most of a row's gradient, so the factor takes up its rounding.
      const float exact = gradient / convert<float>(stored);
      if (fabsf(exact / factor - 1) < 0x1p-7F) factor = exact;
    }
  }
  const bool is_unfit = __syncthreads_or(static_cast<int>(!fits)) != 0;
  if (token < rows.count) factors[token] = is_unfit ? 1 : factor;
  if (threadIdx.x == 0) unfit_bands[blockIdx.x] = is_unfit;
}

}  // namespace

bool runs_fused_matmul(Device device, const Context& context) {
  const DeviceGuard guard(device);
  const plan::DeviceLimits limits = limits_of(device, context);
  int generation = 0;
  check(cudaDeviceGetAttribute(&generation, cudaDevAttrComputeCapabilityMajor, device.index), "reading the chip");
  return generation == 9 && limits.has_sm90_features && limits.largest_cluster >= plan::kClusterBlocks;
}

Tensor fold_logits(const FusedLogits& logits, RowOp op, const std::optional<Exponentials>& exponentials,
                   const Context& context) {
  const MatmulLaunch launch(logits, nullptr, context);
  std::optional<Tensor> parts;
  visit_kernel<true>(op, logits.hidden.dtype(), [&]<class Op, class Half>(Op, Half) {
    using State = ops::State<Op, float>;
    parts = launch.part_states(State::kFields);
    auto* const states = static_cast<State*>(parts->data());
    if constexpr (Op::kPicks && std::is_same_v<Half, BFloat16>) {
      if (exponentials) {
        const FoldEpilogue<Op, true> epilogue{{},
                                              rows_of(logits),
                                              states,
                                              TileOutput<Half>(exponentials->values),
                                              TokenStates<float>(exponentials->reference)};
        return launch.run<Half>(epilogue);
      }
    }
    launch.run<Half>(FoldEpilogue<Op, false>{{}, rows_of(logits), states});
  });
  return parts.value();
}

void emit_gradient(const FusedLogits& logits, RowOp op, const View& states, const View& gradient,
                   const Context& context) {
  emit(logits, op, states, gradient, nullptr, context);
}

Tensor factor_gradient(const FusedLogits& logits, const Exponentials& exponentials, const View& states,
                       const Context& context) {
  const Device device = states.device();
  const DeviceGuard guard(device);
  const std::int64_t tokens = states.shape()[0];
  const std::int64_t bands = ceil_div<std::int64_t>(tokens, plan::kBandTokens);
  Tensor factors = scratch(tokens, DType::float32, device, context);
  const Tensor unfit = scratch(bands, DType::boolean, device, context);
  const Factoring factoring{rows_of(logits),
                            TokenStates<float>(states),
                            TokenStates<float>(exponentials.reference),
                            TileOutput<BFloat16>(exponentials.values),
                            static_cast<float*>(factors.data()),
                            static_cast<bool*>(unfit.data())};
  note_use({exponentials.reference.data()}, context.stream);
  launch(factor_kernel, factoring, {static_cast<unsigned>(bands), plan::kBandTokens}, limits_of(device, context),
         context.stream);
  emit(logits, RowOp::cross_entropy, states, exponentials.values, factoring.unfit_bands, context);
  return factors;
}

}  // namespace sumexp::gpu
