#pragma once

#include "cuda/instances/row_kernels.hpp"
#include "cuda/strategies/direct_kernel.cuh"
#include "cuda/strategies/lanes_kernel.cuh"
#include "cuda/strategies/narrow_kernel.cuh"
#include "ops/row_ops.hpp"

// The closed list of row kernels. The build instantiates it for each operation and kind in a source file of its own.
namespace sumexp::gpu {

// Keeps the first of the kernels offered that serves the form.
template <class Op, plan::Kernel kKernel>
struct KernelSearch {
  const plan::KernelForm& form;
  const void* found = nullptr;

  template <class Input, unsigned kFeatures, class Output = Input>
  void offer() {
    using Offered = Variant<Op, Input, kFeatures, Output>;
    if (found != nullptr || !Offered::serves(form)) return;
    if constexpr (kKernel == plan::Kernel::lanes) found = reinterpret_cast<const void*>(lanes_kernel<Offered>);
    if constexpr (kKernel == plan::Kernel::narrow) found = reinterpret_cast<const void*>(narrow_kernel<Offered>);
    if constexpr (kKernel == plan::Kernel::direct) found = reinterpret_cast<const void*>(direct_kernel<Offered>);
  }

  template <unsigned kFeatures>
  void offer_up_to_float32() {
    offer<Float16, kFeatures>();
    offer<BFloat16, kFeatures>();
    offer<float, kFeatures>();
  }
};

template <class Op, plan::Kernel kKernel>
const void* row_kernel(const plan::KernelForm& form) {
  constexpr bool kIsForward = std::is_same_v<Op, ops::Softmax> || std::is_same_v<Op, ops::LogSoftmax>;
  constexpr bool kIsAttention = std::is_same_v<Op, ops::Softmax> || std::is_same_v<Op, ops::SoftmaxBackward>;
  constexpr unsigned kLeast = kKernel == plan::Kernel::direct ? plan::kSpans : plan::kPlain;
  KernelSearch<Op, kKernel> search{form};
  search.template offer_up_to_float32<kLeast>();
  if constexpr (kKernel != plan::Kernel::narrow) search.template offer<double, kLeast>();
  if constexpr (kKernel == plan::Kernel::narrow && std::is_same_v<Op, ops::Softmax>) {
    search.template offer_up_to_float32<plan::kAnyMasks>();
  }
  if constexpr (kKernel == plan::Kernel::lanes) {
    if constexpr (kIsForward || kIsAttention) {
      search.template offer_up_to_float32<plan::kSpans>();
      search.template offer_up_to_float32<plan::kMasked>();
    }
    if constexpr (kIsAttention) search.template offer_up_to_float32<plan::kBiased>();
    if constexpr (std::is_same_v<Op, ops::Softmax>)
      search.template offer_up_to_float32<plan::kMasked | plan::kBiased>();
    if constexpr (kIsForward) {
      search.template offer<Float16, plan::kSpans, float>();
      search.template offer<BFloat16, plan::kSpans, float>();
    }
    if constexpr (Op::kHasMasks && Op::kResults == 0) {
      search.template offer<float, plan::kSpans, Float16>();
      search.template offer<float, plan::kSpans, BFloat16>();
    }
    search.template offer<float, plan::kAnything>();
    search.template offer<double, plan::kAnything>();
  }
  return search.found;
}

}  // namespace sumexp::gpu
