#pragma once

#include <cstdint>

#include "rows/plan/tile_plan.hpp"
#include "rows/problem.hpp"
#include "rows/row_ops.hpp"

namespace sumexp::plan {

// The options that a kernel is compiled for, as bits. Each kernel takes a scalar temperature.
enum Feature : std::uint8_t {
  kPlain = 0,
  kSpans = 1,                         // lengths, a window, a temperature for each row, and softmin
  kMasked = 2 | kSpans,               // a mask of single bytes
  kBiased = 4 | kSpans,               // a bias of the input's dtype
  kAnyMasks = 8 | kMasked | kBiased,  // each of them or not
  kAnything = 0xff,                   // every option and dtype
};

// What the kernels other than `lanes` are compiled for, in each dtype: one set of features or two.
struct CompiledForms {
  bool any;
  unsigned least;
  unsigned most;
};

template <class Op>
constexpr CompiledForms compiled_forms(KernelKind kernel) {
  constexpr bool kIsSoftmax = std::is_same_v<Op, ops::Softmax>;
  // These two always have a mask or a prior state, which the narrow and stream kernels do not read.
  constexpr bool kIsNeverPlain = std::is_same_v<Op, ops::MaskedSoftCrossEntropy> || Op::kGiven > 0;
  switch (kernel) {
    case KernelKind::looping: return {std::is_same_v<Op, ops::CrossEntropy>, kPlain, kPlain};
    case KernelKind::narrow: return {!kIsNeverPlain, kPlain, kIsSoftmax ? kAnyMasks : kPlain};
    case KernelKind::stream: return {!std::derived_from<Op, ops::EmittingOp> && !kIsNeverPlain, kPlain, kPlain};
    default: return {true, kSpans, kSpans};
  }
}

// What a problem asks of a kernel.
struct KernelForm {
  DType accumulator;
  DType input;
  DType output;
  unsigned features;

  [[nodiscard]] bool needs_only(unsigned offered) const { return input == output && (features & ~offered) == 0; }
  [[nodiscard]] bool suits(KernelKind kernel, RowOp op) const {
    const CompiledForms forms = ops::visit(op, [&]<class Op>(Op) { return compiled_forms<Op>(kernel); });
    return forms.any && needs_only(forms.most);
  }
};

inline KernelForm form_of(const RowProblem& problem) {
  const RowSettings& settings = problem.settings;
  const DType input = problem.lead().dtype;
  unsigned features = kPlain;
  if (problem[kTemperature] || problem.has_spans() || settings.sign < 0) features |= kSpans;
  if (problem[kMask]) features |= size_of(problem[kMask].dtype) == 1 ? kMasked : kAnything;
  if (problem[kBias]) features |= kBiased;
  for (const Slot slot : {kFirst, kSecond, kBias}) {
    if (problem[slot] && problem[slot].dtype != input) features = kAnything;
  }
  if (settings.transforms_x() || (problem.accumulator == DType::float64) != (input == DType::float64))
    features = kAnything;
  return {problem.accumulator, input, problem[kOut] ? problem[kOut].dtype : input, features};
}

}  // namespace sumexp::plan
