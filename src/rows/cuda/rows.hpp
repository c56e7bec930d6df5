#pragma once

#include "rows/problem.hpp"
#include "sumexp/context.hpp"
#include "sumexp/selection.hpp"

// The GPU's forms of the functions in cpu/rows.hpp. They queue their work on the context's stream.
namespace sumexp::gpu {

void run_rows(const RowProblem& problem, Device device, const Context& context);
void select_top(const RowProblem& problem, const Selection& selection, Device device, const Context& context);
void total_mean_weight(const RowProblem& problem, double* total, Device device, const Context& context);

// Tells the memory pool that `stream` touches all of a problem's arrays.
void note_use(const RowProblem& problem, CUstream_st* stream);

}  // namespace sumexp::gpu
