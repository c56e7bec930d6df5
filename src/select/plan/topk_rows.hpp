#pragma once

#include <bit>
#include <functional>

#include "rows/problem.hpp"
#include "runtime/plan/fast_divisor.hpp"
#include "sumexp/context.hpp"
#include "sumexp/selection.hpp"

namespace sumexp::plan {

// Whether kernels number each row's places from its first visible one, with those before it right after the last.
// Hidden places can then be held as -inf, and still follow a visible -inf. Ones that a mask or bias hides would break
// that order.
bool rotates_rows(const RowProblem& problem);

// A top-k problem as its kernels take it, with fewer than 2^31 rows.
struct TopkRows {
  // As in an Indexer, but the operands share their divisors, which keeps a kernel's argument small.
  struct Operand : Buffer {
    int size_bits;  // of an element
    std::int64_t axis_stride;
    std::int64_t stride;
    std::int64_t jumps[kMaxRank - 2];  // how far the offset departs from a dimension's course each time it wraps
  };

  static constexpr unsigned kSlotsRead = 1U << kScores | 1U << kBias | 1U << kMask | 1U << kTemperature | 1U << kSink |
                                         1U << kLengths | 1U << kQuery | 1U << kResult;
  // Where one of those lies in `operands`.
  static constexpr int position_of(Slot slot) { return std::popcount(kSlotsRead & ((1U << slot) - 1)); }

  TopkRows(const RowProblem& problem, const Selection& selection);

  [[nodiscard]] SUMEXP_INLINE bool has(Slot slot) const { return ((slots & kSlotsRead) >> slot & 1U) != 0; }
  SUMEXP_INLINE const Operand& operator[](Slot slot) const { return operands[position_of(slot)]; }

  [[nodiscard]] SUMEXP_INLINE DType dtype_in(Slot slot) const { return (*this)[slot].dtype; }

  [[nodiscard]] SUMEXP_INLINE std::int64_t offset_of(int row, Slot slot) const {
    const Operand& operand = (*this)[slot];
    std::int64_t offset = static_cast<unsigned>(row) * operand.stride;
    if (wraps == 0) return offset;
    row = sizes[0].divide(row).quotient;
    offset += static_cast<unsigned>(row) * operand.jumps[0];
    SUMEXP_NO_UNROLL
    for (int d = 1; d < wraps; ++d) {
      row = sizes[d].divide(row).quotient;
      offset += static_cast<unsigned>(row) * operand.jumps[d];
    }
    return offset;
  }

  [[nodiscard]] SUMEXP_INLINE std::int64_t address_of(int row, Slot slot, std::int64_t elements_on = 0) const {
    const Operand& operand = (*this)[slot];
    return reinterpret_cast<std::int64_t>(operand.data) + ((offset_of(row, slot) + elements_on) << operand.size_bits);
  }

  Selection selection;
  std::int64_t width;
  std::int64_t* indices;  // laid out as kResult is
  int count;
  int wraps;  // the dimensions of rows, but for the outermost
  unsigned slots = 0;
  bool rotates;
  bool has_sink;
  FastDivisor sizes[kMaxRank - 2];
  Operand operands[std::popcount(kSlotsRead)];
};

// Halves the rows until a slice `fits`, or is one row, and calls `visitor` with each slice.
void for_each_slice(const RowProblem& problem, const std::function<bool(const RowProblem&)>& fits,
                    const std::function<void(const RowProblem&)>& visitor);

}  // namespace sumexp::plan
