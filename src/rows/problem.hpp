#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "core/buffer.hpp"
#include "sumexp/dims.hpp"

namespace sumexp {

enum class RowOp : std::uint8_t {
  softmax,
  log_softmax,
  softmax_backward,
  log_softmax_backward,
  logsumexp,
  cross_entropy,
  soft_cross_entropy,
  masked_soft_cross_entropy,
  token_entropy,
  token_moments,
  kl_divergence,
  jensen_shannon,
  sum,
};

// The arrays of a row problem. Each operation's header in ops/ says what it takes as kFirst and kSecond.
enum Slot : std::uint8_t {
  // One value for each place of a row.
  kScores,
  kFirst,
  kSecond,
  kBias,
  kMask,
  kOut,  // if absent, nothing is emitted
  // One value a row.
  kTemperature,
  kSink,
  kLengths,
  kTarget,
  kUpstream,
  kQuery,  // has strides but no memory: a row's offset is its query index under a window
  kSecondUpstream,
  kResult,
  kSecondResult,
  // States, in the accumulator's dtype, with the fields adjacent. Along the axis lie `states_in` states to merge.
  kStatesIn,   // if present, these replace the fold
  kStatesOut,  // if present, the row's state goes here, and nothing is finished or emitted
};
// Each row's state under an operation's Prior, with the fields adjacent. No operation has both of these.
inline constexpr Slot kPrior = kSecondUpstream;
inline constexpr int kPlaceSlots = kOut + 1;
inline constexpr int kSlots = kStatesOut + 1;
template <Slot kSlot>
using SlotTag = std::integral_constant<Slot, kSlot>;

// What is the same for all rows.
struct RowSettings {
  bool operator==(const RowSettings&) const = default;
  // Whether x goes through more than a factor on its way to a score. Only the general kernels do that.
  [[nodiscard]] bool transforms_x() const { return softcap != 0 || first_softcap != 0; }

  double sign = 1;  // -1 for softmin
  double temperature = 1;
  double softcap = 0;        // 0 for none
  double first_softcap = 0;  // the same for a second row of scores, in kFirst
  std::int64_t length = 0;   // places that a row keeps at most
  // If windowed, query i keeps places [i + window_begin, i + window_end). An open side lies outside every row.
  std::int64_t window_begin = 0;
  std::int64_t window_end = 0;
  bool windowed = false;
  double sink = -std::numeric_limits<double>::infinity();  // unless each row has one in kSink
  bool biased = false;         // the scores have a bias, even in a pass that reads only their states
  bool empty_is_zero = false;  // a row with nothing to sum gives zeros, not NaN

  std::int64_t ignore_index = 0;
  std::int64_t first_class = 0;  // the class of the row's first place
  std::int64_t classes = 0;
  Buffer class_weight;
  std::int64_t class_weight_stride = 0;
  double label_smoothing = 0;
  double z_loss = 0;
  double result_sign = 1;  // -1 turns a cross-entropy into a log-probability

  // Upstream gradients, 1 if absent, are multiplied by `factor` and divided by the scalar at `divisor`.
  double factor = 1;
  Buffer divisor;
  // kUpstream is one scalar. If it equals kSecondUpstream, or without that unit_upstream, the call does nothing.
  bool skip_if_unit_upstream = false;
  double unit_upstream = 1;
  bool gradient_of_first = false;  // for a divergence: emit the gradient in q, not in p
  double beta = 0;                 // p's share of the mixture in Jensen-Shannon
};

struct RowOperand : Buffer {
  std::int64_t axis_stride = 0;
  Dims strides;  // over RowProblem::rows; zeros if absent
};

// A checked call in canonical form, which every back end takes: at least one row, each of `width` places.
struct RowProblem {
  RowOp op = RowOp::softmax;
  DType accumulator = DType::float32;  // or float64; operands of any floating dtype convert to it
  std::int64_t width = 0;              // may be 0
  std::int64_t states_in = 0;
  Dims rows;  // sorted and merged, the innermost first; empty for a single row
  std::array<RowOperand, kSlots> operands;
  RowSettings settings;

  [[nodiscard]] const RowOperand& operator[](Slot slot) const { return operands[slot]; }
  [[nodiscard]] bool has(Slot slot) const { return slot == kQuery ? settings.windowed : bool(operands[slot]); }
  // Whether some row may be visible only in part, before any mask.
  [[nodiscard]] bool has_spans() const { return has(kLengths) || has(kQuery) || settings.length < width; }
  // The operand whose layout the traversal follows.
  [[nodiscard]] const RowOperand& lead() const { return operands[kScores] ? operands[kScores] : operands[kFirst]; }
};

}  // namespace sumexp
