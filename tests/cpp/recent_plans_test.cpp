#include "rows/plan/recent_plans.hpp"

#include <gtest/gtest.h>

#include "rows/plan/row_plan.hpp"
#include "support/row_problems.hpp"

namespace sumexp::plan {
namespace {

TEST(RecentPlans, ServeTheSameProblemAtOtherAddressesAndNoOther) {
  RecentPlans recent;
  for (int seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    RowProblem problem = Generator(seed).problem(1e6);
    DeviceLimits limits = kH100;
    limits.l2_bytes += seed;  // so that no earlier problem can match
    EXPECT_EQ(recent.find(problem, limits, {}), nullptr);
    recent.keep(RowPlan(problem, limits, {}).launches());

    for (int slot = 0; slot < kSlots; ++slot) {
      RowOperand& operand = problem.operands[slot];
      if (operand) operand.data = fake_address(number_of(operand.data) + 512L * (slot + 1));
    }
    Launches* const found = recent.find(problem, limits, {});
    ASSERT_NE(found, nullptr);
    const auto summary = [&](Launches launches) {
      std::vector<std::intptr_t> numbers;
      launches.for_each(problem, fake_address(256), [&](const TilePlan& plan) {
        for (const std::byte* data : plan.data) numbers.push_back(number_of(data));
        for (const Staging& staging : plan.staging) numbers.push_back(staging.offset);
        numbers.push_back(plan.blocks);
      });
      return numbers;
    };
    EXPECT_EQ(summary(*found), summary(RowPlan(problem, limits, {}).launches()));

    std::vector<RowProblem> others(5, problem);
    others[0].width += 1;
    others[1].operands[kScores].axis_stride += 1;
    others[2].operands[kScores].data = fake_address(number_of(problem[kScores].data) + 8);
    others[3].operands[kLengths] = problem[kScores];
    others[4].settings.softcap = 1;
    for (const RowProblem& other : others) EXPECT_EQ(recent.find(other, limits, {}), nullptr);
    EXPECT_EQ(recent.find(problem, limits, {.portable = true}), nullptr);
    limits.largest_cluster = 8;
    EXPECT_EQ(recent.find(problem, limits, {}), nullptr);
  }
}

}  // namespace
}  // namespace sumexp::plan
