#pragma once

#include "rows/problem.hpp"
#include "sumexp/context.hpp"
#include "sumexp/selection.hpp"

namespace sumexp::host {

void run_rows(const RowProblem& problem, const Context& context);

// `problem` is a log_softmax without kOut. The values go along kResult's axis, the indices along kSecondResult's.
void select_top(const RowProblem& problem, const Selection& selection, const Context& context);

// Sums ops::mean_weight_of over the targets.
void total_mean_weight(const RowProblem& problem, double* total, const Context& context);

}  // namespace sumexp::host
