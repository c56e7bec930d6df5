#include "head/plan/head_plan.hpp"

#include <algorithm>
#include <ostream>

#include "core/layout.hpp"
#include "head/plan/tile_schedule.hpp"

namespace sumexp::plan {
namespace {

// Summing n shares in a half multiplies its rounding error by sqrt((n + 1) / 2).
constexpr std::int64_t kFewShares = 3;
constexpr std::int64_t kMostShares = 8;
// With fewer, a matmul spends more time on its weights, or on the float32 sums that it adds to, than on products.
constexpr std::int64_t kFewestClasses = 2048;
constexpr std::int64_t kFewestTokens = 768;

// The most of `fitting` lines that make whole tiles of a matmul.
std::int64_t unit_within(std::int64_t fitting, std::int64_t band) {
  return fitting >= 4 * band ? band : fitting >= kTileTokens ? kTileTokens : fitting >= 8 ? 8 : 1;
}

// Cuts `count` lines into as few like parts as fit the budget, and returns their length.
std::int64_t part_within(std::int64_t count, std::int64_t line_bytes, std::int64_t budget, std::int64_t band) {
  const std::int64_t fitting = std::max<std::int64_t>(budget / std::max<std::int64_t>(line_bytes, 1), 1);
  if (fitting >= count) return std::max<std::int64_t>(count, 1);
  const std::int64_t unit = unit_within(fitting, band);
  return round_up(ceil_div(count, ceil_div(count, fitting / unit * unit)), unit);
}

class Planner {
 public:
  explicit Planner(const HeadProblem& problem) : problem_(problem), bytes_(problem.bytes) {}

  // Chunks of at most so many classes, with as many tokens as fit.
  [[nodiscard]] HeadPass with_classes(std::int64_t classes, std::int64_t budget) const {
    const std::int64_t line = pitch_of(classes) * bytes_.held + bytes_.token;
    return sized(part_within(problem_.tokens, line, held_share(budget, classes), kBandTokens), classes, budget);
  }

  // As many tokens as leave room for some classes, and then as many classes as fit.
  [[nodiscard]] HeadPass with_most_tokens(std::int64_t budget) const {
    const std::int64_t tokens = with_classes(std::min(kFewestClasses, problem_.classes), budget).tokens;
    const std::int64_t left =
        held_share(budget, budget / std::max<std::int64_t>(tokens * bytes_.held, 1)) - tokens * bytes_.token;
    return sized(tokens, part_within(problem_.classes, tokens * bytes_.held, left, kStepClasses), budget);
  }

  [[nodiscard]] std::int64_t shares(const HeadPass& pass) const { return ceil_div(problem_.tokens, pass.tokens); }
  [[nodiscard]] bool is_accurate(const HeadPass& pass, std::int64_t most_shares) const {
    return !problem_.sums_in_half || shares(pass) <= most_shares;
  }

  // Sums the weight gradient of so many classes at a time in float32.
  [[nodiscard]] HeadPass summing_widely(std::int64_t slab) const {
    HeadPass pass = with_classes(slab, problem_.workspace_bytes - slab * problem_.width * 4);
    pass.slab = std::max<std::int64_t>(slab, 1);
    pass.sums_widely = true;
    return pass;
  }

 private:
  // The passing bytes of the first rows lie where the later rows will be held. Those of the last need some more.
  [[nodiscard]] std::int64_t held_share(std::int64_t budget, std::int64_t classes) const {
    return budget - std::min(budget / 4, kFewestTokens * pitch_of(classes) * bytes_.passing);
  }

  [[nodiscard]] HeadPass sized(std::int64_t tokens, std::int64_t classes, std::int64_t budget) const {
    const std::int64_t pitch = pitch_of(classes);
    const std::int64_t least = pitch * (tokens * bytes_.held + bytes_.passing);
    const std::int64_t most = pitch * tokens * (bytes_.held + bytes_.passing);
    return {std::max<std::int64_t>(problem_.classes, 1),
            tokens,
            std::max<std::int64_t>(classes, 1),
            bytes_,
            std::clamp((budget - tokens * bytes_.token) / 256 * 256, least, most),
            problem_.wants_hidden,
            problem_.wants_weight};
  }

  const HeadProblem& problem_;
  const ChunkBytes& bytes_;
};

}  // namespace

std::int64_t pitch_of(std::int64_t classes) {
  return round_up<std::int64_t>(classes, classes < kClassAlignment ? 8 : kClassAlignment);
}

HeadPlan plan_head(const HeadProblem& problem) {
  const Planner planner(problem);
  const std::int64_t budget = problem.workspace_bytes;
  HeadPass rows = planner.with_classes(problem.classes, budget);
  if (!problem.wants_weight || planner.shares(rows) <= 1) return {rows, {}};
  const HeadPass blocks = planner.with_most_tokens(budget);
  const bool has_fewer_shares = planner.shares(blocks) < planner.shares(rows);
  if (problem.has_states && has_fewer_shares && planner.is_accurate(blocks, kFewShares)) return {{}, blocks};
  if (planner.is_accurate(rows, kFewShares)) return {rows, {}};

  const std::int64_t sum_bytes = problem.classes * problem.width * 4;
  if (sum_bytes <= budget / 2) return {planner.summing_widely(problem.classes), {}};
  if (problem.has_states && planner.is_accurate(blocks, kMostShares)) return {{}, blocks};
  // Without passing bytes the gradient may come with factors, whose rounding counts as two shares.
  if (planner.is_accurate(rows, problem.bytes.passing > 0 ? kMostShares : kMostShares - 2)) return {rows, {}};
  if (sum_bytes < budget) {
    const HeadPass widely = planner.summing_widely(problem.classes);
    if (widely.tokens >= kFewestTokens) return {widely, {}};
  }

  rows.takes_weight = false;
  if (planner.is_accurate(blocks, kMostShares)) {
    rows.takes_hidden = false;
    return {rows, blocks};
  }
  HeadPass slabs = planner.summing_widely(part_within(problem.classes, problem.width * 4, budget / 2, kStepClasses));
  slabs.takes_hidden = false;
  return {rows.takes_hidden || !problem.has_states ? std::optional(rows) : std::nullopt, slabs};
}

HeadPass whole_pass(const HeadProblem& problem) {
  return Planner(problem).with_classes(problem.classes, std::int64_t{1} << 62);
}

bool fits_whole(const HeadProblem& problem) {
  return whole_pass(problem).buffer_bytes + problem.tokens * problem.bytes.token <= problem.workspace_bytes;
}

std::int64_t rows_at_once(std::int64_t rows, std::int64_t classes, const ChunkBytes& bytes, std::int64_t free_bytes) {
  if (bytes.passing == 0 || classes == 0) return rows;
  const std::int64_t fitting = free_bytes / (pitch_of(classes) * (bytes.held + bytes.passing));
  if (fitting >= rows) return rows;
  const std::int64_t unit = fitting >= kBandTokens ? kBandTokens : unit_within(fitting, kBandTokens);
  return fitting / unit * unit;
}

std::ostream& operator<<(std::ostream& stream, const HeadPlan& plan) {
  const auto print = [&](const HeadPass& pass, bool has_all_classes) {
    stream << "chunks of " << pass.tokens << " tokens";
    if (!has_all_classes) stream << " and " << pass.classes << " classes";
    if (pass.takes_weight) stream << ", summing the weight gradient" << (pass.sums_widely ? " in float32" : "");
  };
  if (plan.by_rows) print(*plan.by_rows, true);
  if (plan.by_rows && plan.by_classes) stream << ", then ";
  if (plan.by_classes) print(*plan.by_classes, false);
  return stream;
}

}  // namespace sumexp::plan
