#pragma once

#include <cstdint>
#include <optional>

#include "rows/problem.hpp"
#include "sumexp/context.hpp"
#include "sumexp/selection.hpp"

// Brings a checked call into canonical form, and hands it to a back end.
namespace sumexp {

// A row problem in the caller's dimensions.
struct RowTask {
  RowProblem problem;  // its `rows` are the whole shape, and its strides span that
  std::uint32_t axes;  // a bit for each
  Device device;

  [[nodiscard]] bool reduces(int dimension) const { return (axes >> dimension & 1U) != 0; }
};

void run_rows(const RowTask& task, const Context& context);
void select_top(const RowTask& task, const Selection& selection, const Context& context);
// The divisor of a mean over the task's targets, as a float64 scalar. There must be a row.
Tensor total_target_weight(const RowTask& task, const Context& context);

}  // namespace sumexp
