#include "head/plan/head_plan.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "head/plan/tile_schedule.hpp"

namespace sumexp::plan {
namespace {

class HeadPlans : public testing::Test {
 protected:
  // Each order of magnitude is as likely.
  std::int64_t size_between(double least, double most) {
    return std::llround(least * std::pow(most / least, std::uniform_real_distribution<>()(engine_)));
  }
  bool either() { return engine_() % 2 == 0; }

  std::mt19937 engine_{15};  // NOLINT(cert-msc32-c,cert-msc51-cpp)
};

TEST_F(HeadPlans, TheRunsOfAScheduleCoverEachTileOnce) {
  for (int trial = 0; trial < 300; ++trial) {
    const std::int64_t tokens = size_between(1, 1e5);
    const std::int64_t classes = size_between(1, 3e5);
    const auto multiprocessors = static_cast<int>(size_between(2, 144));
    const TileSchedule schedule = schedule_tiles(tokens, classes, size_between(16, 4e4), multiprocessors, 50 << 20);
    ASSERT_GE(schedule.bands * kBandTokens, tokens);
    ASSERT_GE(schedule.steps * kStepClasses, classes);
    ASSERT_LE(schedule.clusters * kClusterBlocks, multiprocessors);
    std::vector<int> steps(static_cast<std::size_t>(schedule.bands) * schedule.steps);
    std::vector<int> states(schedule.runs());
    for (int index = 0; index < schedule.runs(); ++index) {
      const TileRun run = schedule.run(index);
      ++states.at(run.band * schedule.spans + run.span);
      for (int step = run.first_step; step < run.end_step; ++step) ++steps.at(run.band * schedule.steps + step);
    }
    ASSERT_EQ(steps, std::vector<int>(steps.size(), 1));
    ASSERT_EQ(states, std::vector<int>(states.size(), 1));
  }
}

TEST_F(HeadPlans, APlanTakesEachGradientOnceWithinTheWorkspace) {
  for (int trial = 0; trial < 3000; ++trial) {
    const std::int64_t width = size_between(8, 16384);
    HeadProblem problem{size_between(1, 1e6),
                        size_between(1, 1e6),
                        width,
                        {2,
                         either()   ? 0
                         : either() ? 4
                                    : 8,
                         8 * width},
                        size_between(3e7, 3e9),
                        either(),
                        either()};
    problem.sums_in_half = problem.wants_weight && either();
    problem.has_states = either();
    const HeadPlan plan = plan_head(problem);
    ASSERT_TRUE(plan.by_rows || problem.has_states);
    int of_hidden = 0;
    int of_weight = 0;
    for (const auto& pass : {plan.by_rows, plan.by_classes}) {
      if (!pass) continue;
      of_hidden += static_cast<int>(pass->takes_hidden);
      of_weight += static_cast<int>(pass->takes_weight);
      ASSERT_TRUE(!pass->takes_hidden || pass->slab == problem.classes);
      const std::int64_t sums = pass->sums_widely ? pass->slab * width * 4 : 0;
      ASSERT_LE(pass->buffer_bytes + sums + pass->tokens * problem.bytes.token, problem.workspace_bytes) << plan;
      if (pass->takes_weight && problem.sums_in_half && !pass->sums_widely) {
        ASSERT_LE(problem.tokens, 8 * pass->tokens);
      }
      // The passing bytes of some rows never reach the rows that are held.
      const std::int64_t pitch = pitch_of(pass->classes);
      for (std::int64_t done = 0; done < pass->tokens;) {
        const std::int64_t rows = rows_at_once(pass->tokens - done, pass->classes, problem.bytes,
                                               pass->buffer_bytes - done * pitch * problem.bytes.held);
        ASSERT_GT(rows, 0);
        done += rows;
        ASSERT_LE((done * problem.bytes.held + rows * problem.bytes.passing) * pitch, pass->buffer_bytes);
      }
    }
    ASSERT_EQ(of_hidden, static_cast<int>(problem.wants_hidden));
    ASSERT_EQ(of_weight, static_cast<int>(problem.wants_weight));
  }
}

}  // namespace
}  // namespace sumexp::plan
