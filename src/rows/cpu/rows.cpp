#include "rows/cpu/rows.hpp"

#include "core/layout.hpp"
#include "rows/cpu/tiling.hpp"
#include "rows/cpu/vector/entry_points.hpp"
#include "runtime/cpu/targets.hpp"
#include "scores/row_inputs.hpp"

namespace sumexp::host {
namespace {

void explain(const RowProblem& problem, const Tiling& tiling, std::string& text) {
  text += "cpu " + std::string(name_of(active_target())) + ": " + describe(problem, tiling) + "\n";
}

bool has_unit_upstream(const RowProblem& problem) {
  const auto scalar = [&](Slot slot) { return load_as<double>(problem[slot].data, problem[slot].dtype, 0); };
  return scalar(kUpstream) == (problem[kSecondUpstream] ? scalar(kSecondUpstream) : problem.settings.unit_upstream);
}

}  // namespace

void run_rows(const RowProblem& problem, const Context& context) {
  const Tiling tiling = tile_rows(problem, SUMEXP_FOR_TARGET(vector_unit)(), context.hints);
  if (context.explanation != nullptr) return explain(problem, tiling, *context.explanation);
  if (problem.settings.skip_if_unit_upstream && has_unit_upstream(problem)) return;
  SUMEXP_FOR_TARGET(run_tiles)(problem, tiling);
}

void select_top(const RowProblem& problem, const Selection& selection, const Context& context) {
  const Tiling tiling = tile_selection(problem, selection.k, SUMEXP_FOR_TARGET(vector_unit)(), context.hints);
  if (context.explanation != nullptr) return explain(problem, tiling, *context.explanation);
  (tiling.along ? SUMEXP_FOR_TARGET(select_along) : SUMEXP_FOR_TARGET(select_across))(problem, tiling, selection);
}

void total_mean_weight(const RowProblem& problem, double* total, const Context& context) {
  if (context.explanation != nullptr) return;
  const RowOperand& targets = problem[kTarget];
  // The rounding of each addition is carried along, since float64 class weights leave no spare precision.
  double sum = 0;
  double lost = 0;
  for_each_offset(problem.rows, targets.strides, [&](std::int64_t offset) {
    const auto target = load_as<std::int64_t>(targets.data, targets.dtype, offset);
    const double weight = ops::mean_weight_of(target, problem.settings);
    const double next = sum + weight;
    lost += weight - (next - sum);
    sum = next;
  });
  *total = std::isfinite(sum) ? sum + lost : sum;
}

}  // namespace sumexp::host
