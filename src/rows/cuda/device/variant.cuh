#pragma once

#include <type_traits>

#include "core/convert.hpp"
#include "rows/plan/kernel_form.hpp"
#include "rows/plan/tile_plan.hpp"
#include "runtime/cuda/shared_memory.cuh"

namespace sumexp::gpu {

// What a kernel knows when it is compiled. With plan::kAnything, the storage types only give the accumulator, and
// the kernel chooses among dtypes and options by uniform branches, once for each pack of places.
template <class OpType, class InputType, unsigned kFeatures, class OutputType = InputType,
          plan::KernelKind kKindOfKernel = plan::KernelKind::lanes>
struct Variant {
  using Op = OpType;
  using Input = InputType;
  using Output = OutputType;
  using T = std::conditional_t<std::is_same_v<Input, double>, double, float>;
  static constexpr bool kGeneral = kFeatures == plan::kAnything;
  static constexpr plan::KernelKind kKernel = kKindOfKernel;
  static constexpr bool kIsNarrow = kKernel == plan::KernelKind::narrow;
  // Launch bounds that leave registers for the threads that the planner counts on.
  static constexpr int kResidentThreads = plan::resident_threads(kKernel, sizeof(T));
  static constexpr int kBoundBlocks = kResidentThreads / plan::most_threads(kKernel);
  static constexpr int kBoundThreads = kResidentThreads / kBoundBlocks;
  static constexpr Slot kLead = Op::kPeaks > 0 ? kScores : kFirst;

  // The same for a row whose mask need not be applied, where that is worth its code.
  static constexpr bool kMayDropMask = kFeatures == plan::kMasked;
  using Maskless =
      std::conditional_t<kMayDropMask, Variant<OpType, InputType, plan::kSpans, OutputType, kKindOfKernel>, Variant>;

  static constexpr bool offers(unsigned feature) { return (kFeatures & feature) == feature; }

  // Whether lanes try the operation's rough fold first.
  static constexpr bool kTriesRough = Op::kRoughSums > 0 && sizeof(T) == 4 && !offers(plan::kMasked);

  static constexpr bool serves(const plan::KernelForm& form) {
    if (form.accumulator != dtype_of<T>) return false;
    const bool has_its_masks = offers(plan::kAnyMasks) || (form.features | plan::kSpans) == (kFeatures | plan::kSpans);
    return kGeneral || (form.input == dtype_of<Input> && form.output == dtype_of<OutputType> && offers(form.features) &&
                        has_its_masks);
  }

  static constexpr bool may_have(Slot slot) {
    switch (slot) {
      case kScores: return Op::kPeaks > 0 || (kGeneral && Op::kEmits);
      case kFirst: return Op::kOperands >= 1;
      case kSecond: return Op::kOperands >= 2;
      case kBias: return Op::kIsSoftmaxFamily && offers(plan::kBiased);
      case kMask: return Op::kHasMask && offers(plan::kMasked);
      case kOut: return Op::kEmits;
      case kTemperature: return offers(plan::kSpans);
      case kSink: return Op::kIsSoftmaxFamily && Op::kPeaks > 0;
      case kLengths:
      case kQuery: return Op::kIsSoftmaxFamily && offers(plan::kSpans);
      case kTarget: return Op::kHasTarget || Op::kSkipsRows;
      case kUpstream: return Op::kHasUpstream;
      case kSecondUpstream:
      case kSecondResult: return Op::kResults == 2;
      case kResult: return Op::kResults >= 1;
      default: return !kIsNarrow && kKernel != plan::KernelKind::looping;  // states
    }
  }

  // Whether a launch that reads places has this input. Those that go with targets are optional in any kernel.
  template <class Plan>
  __device__ __forceinline__ static bool reads(const Plan& plan, Slot slot) {
    return may_have(slot) && (slot == kLead || (!offers(plan::kAnyMasks) && !Op::kHasTarget) || plan.has(slot));
  }

  // Calls `visitor(Stored{})` with the type of an operand's elements. A mask's is an unsigned integer.
  template <Slot kSlot, class Plan, class Visitor>
  __device__ __forceinline__ static void visit_storage(const Plan& plan, Visitor&& visitor) {
    if constexpr (!kGeneral) {
      visitor(std::conditional_t<kSlot == kMask, std::uint8_t, std::conditional_t<kSlot == kOut, OutputType, Input>>{});
    } else if constexpr (kSlot == kMask) {
      visit_word(size_of(plan.dtype_in(kMask)), visitor);
    } else {
      visit_floating(plan.dtype_in(kSlot), visitor);
    }
  }
};

}  // namespace sumexp::gpu
