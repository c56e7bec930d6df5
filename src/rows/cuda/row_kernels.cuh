#pragma once

#include "rows/cuda/kernels/direct_kernel.cuh"
#include "rows/cuda/kernels/lanes_kernel.cuh"
#include "rows/cuda/kernels/narrow_kernel.cuh"
#include "rows/cuda/kernels/stream_kernel.cuh"
#include "rows/cuda/row_kernels.hpp"
#include "rows/row_ops.hpp"

// The closed list of row kernels. The build instantiates it for each operation in two source files.
namespace sumexp::gpu {

// Keeps the first of the kernels offered that serves the form.
template <class Op, plan::KernelKind kKernel>
struct KernelSearch {
  const plan::KernelForm& form;
  const void* found = nullptr;

  template <class Input, unsigned kFeatures, class Output = Input>
  void offer() {
    using Offered = Variant<Op, Input, kFeatures, Output, kKernel>;
    if (found != nullptr || !Offered::serves(form)) return;
    if constexpr (kKernel == plan::KernelKind::lanes || kKernel == plan::KernelKind::looping)
      found = reinterpret_cast<const void*>(lanes_kernel<Offered>);
    if constexpr (kKernel == plan::KernelKind::narrow) found = reinterpret_cast<const void*>(narrow_kernel<Offered>);
    if constexpr (kKernel == plan::KernelKind::direct) found = reinterpret_cast<const void*>(direct_kernel<Offered>);
    if constexpr (kKernel == plan::KernelKind::stream) found = reinterpret_cast<const void*>(stream_kernel<Offered>);
  }

  template <unsigned kFeatures>
  void offer_up_to_float32() {
    offer<Float16, kFeatures>();
    offer<BFloat16, kFeatures>();
    offer<float, kFeatures>();
  }

  template <unsigned kFeatures>
  void offer_each_dtype() {
    offer_up_to_float32<kFeatures>();
    offer<double, kFeatures>();
  }
};

// The lanes kernel takes anything, and has a variant of its own for each common form.
template <class Op>
void offer_lanes_kernels(KernelSearch<Op, plan::KernelKind::lanes>& search) {
  constexpr bool kIsForward = std::is_same_v<Op, ops::Softmax> || std::is_same_v<Op, ops::LogSoftmax>;
  constexpr bool kIsAttention = std::is_same_v<Op, ops::Softmax> || std::is_same_v<Op, ops::SoftmaxBackward>;
  if constexpr (std::is_same_v<Op, ops::JensenShannon>) {
    search.template offer_up_to_float32<plan::kSpans>();
  } else if constexpr (!std::is_same_v<Op, ops::MaskedSoftCrossEntropy>) {
    search.template offer_each_dtype<plan::kPlain>();
  }
  if constexpr (Op::kHasMask && !Op::kIsSoftmaxFamily) search.template offer_up_to_float32<plan::kAnyMasks>();
  if constexpr (kIsForward || kIsAttention) {
    search.template offer_up_to_float32<plan::kSpans>();
    search.template offer_up_to_float32<plan::kMasked>();
    search.template offer<double, plan::kAnyMasks>();
  }
  if constexpr (std::is_same_v<Op, ops::LogSumExp>) search.template offer_up_to_float32<plan::kSpans>();
  if constexpr (kIsAttention) search.template offer_up_to_float32<plan::kBiased>();
  if constexpr (std::is_same_v<Op, ops::Softmax>) search.template offer_up_to_float32<plan::kMasked | plan::kBiased>();
  if constexpr (kIsForward) {
    search.template offer<Float16, plan::kSpans, float>();
    search.template offer<BFloat16, plan::kSpans, float>();
  }
  // A linear head has logits in float32, and their gradient in a half.
  constexpr bool kServesHead = Op::kSkipsRows || (Op::kHasTarget && !std::is_same_v<Op, ops::MaskedSoftCrossEntropy>);
  if constexpr (std::derived_from<Op, ops::EmittingOp> || kServesHead) {
    search.template offer<float, plan::kSpans, Float16>();
    search.template offer<float, plan::kSpans, BFloat16>();
  }
  search.template offer<float, plan::kAnything>();
  search.template offer<double, plan::kAnything>();
}

template <class Op, plan::KernelKind kKernel>
const void* row_kernel(const plan::KernelForm& form) {
  KernelSearch<Op, kKernel> search{form};
  constexpr plan::CompiledForms kForms = plan::compiled_forms<Op>(kKernel);
  if constexpr (kKernel == plan::KernelKind::lanes) {
    offer_lanes_kernels(search);
  } else if constexpr (kForms.any) {
    search.template offer_each_dtype<kForms.least>();
    if constexpr (kForms.most != kForms.least) search.template offer_each_dtype<kForms.most>();
  }
  return search.found;
}

}  // namespace sumexp::gpu

#define SUMEXP_INSTANTIATE_ROW_KERNELS(op, kind)                                                 \
  template const void* sumexp::gpu::row_kernel<sumexp::ops::op, sumexp::plan::KernelKind::kind>( \
      const sumexp::plan::KernelForm&);
