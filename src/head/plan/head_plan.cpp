#include "head/plan/head_plan.hpp"

#include <algorithm>
#include <ostream>

#include "core/layout.hpp"

namespace sumexp::plan {
namespace {

constexpr std::int64_t kGemmTile = 128;
// Summing n shares in a half multiplies its rounding error by sqrt((n + 1) / 2).
constexpr std::int64_t kFewShares = 3;
constexpr std::int64_t kMostShares = 6;

// The lines of logits along one axis.
struct Lines {
  std::int64_t count;
  std::int64_t bytes;  // each

  // As few chunks as fit, of nearly equal length.
  [[nodiscard]] std::int64_t chunk_within(std::int64_t budget) const {
    const std::int64_t fitting = std::max<std::int64_t>(budget / std::max<std::int64_t>(bytes, 1), 1);
    if (fitting >= count) return std::max<std::int64_t>(count, 1);
    const std::int64_t unit = fitting >= kGemmTile ? kGemmTile : fitting >= 8 ? 8 : 1;
    return round_up(ceil_div(count, ceil_div(count, fitting / unit * unit)), unit);
  }
};

std::optional<HeadPass> summing_pass(Lines lines, HeadGradient gradient, std::int64_t elements, std::int64_t budget) {
  const std::int64_t length = lines.chunk_within(budget);
  const std::int64_t shares = ceil_div(lines.count, length);
  if (!gradient.is_wanted) return HeadPass{length};
  if (!gradient.is_half || shares <= kFewShares) return HeadPass{length, true};
  const std::int64_t sum_bytes = elements * 4;
  if (sum_bytes <= budget / 2) return HeadPass{lines.chunk_within(budget - sum_bytes), true, true};
  if (shares <= kMostShares) return HeadPass{length, true};
  return std::nullopt;
}

}  // namespace

HeadPlan plan_head(const HeadProblem& problem) {
  const std::int64_t budget = problem.workspace_bytes;
  const Lines rows{problem.tokens, round_up(problem.classes, kClassAlignment) * problem.logit_bytes};
  const Lines columns{problem.classes, problem.tokens * problem.logit_bytes};
  const auto by_tokens = summing_pass(rows, problem.weight, problem.classes * problem.width, budget);
  if (problem.has_states) {
    const auto by_classes = summing_pass(columns, problem.hidden, problem.tokens * problem.width, budget);
    if (by_classes) return {std::nullopt, by_classes};
  }
  if (by_tokens) return {by_tokens, std::nullopt};
  return {HeadPass{rows.chunk_within(budget)}, HeadPass{columns.chunk_within(budget)}};
}

std::ostream& operator<<(std::ostream& stream, const HeadPlan& plan) {
  const auto print = [&](const HeadPass& pass, const char* lines, const char* shared) {
    stream << "chunks of " << pass.length << ' ' << lines;
    if (pass.sums_shares)
      stream << ", summing the " << shared << " gradient" << (pass.sums_widely ? " in float32" : "");
  };
  if (plan.by_tokens) print(*plan.by_tokens, "tokens", "weight");
  if (plan.by_tokens && plan.by_classes) stream << ", then ";
  if (plan.by_classes) print(*plan.by_classes, "classes", "hidden");
  return stream;
}

}  // namespace sumexp::plan
