#include "support/backends.hpp"

#include <cmath>
#include <cstdlib>

namespace sumexp::test {

std::vector<Backend> every_device() { return {{"cpu", cpu()}, {"cuda", cuda()}}; }

std::vector<Backend> every_plan() {
  using enum PlanHints::Strategy;
  return {{"cpu", cpu()},
          {"cpu_along", cpu(), {.lanes = 2}},
          {"cpu_across", cpu(), {.lanes = 1}},
          {"cpu_split", cpu(), {.strategy = split, .parts = 3}},
          {"cuda", cuda()},
          {"cuda_block", cuda(), {.strategy = block}},
          {"cuda_block_one_lane", cuda(), {.strategy = block, .lanes = 1}},
          {"cuda_block_one_row", cuda(), {.strategy = block, .threads = 256, .lanes = 256, .rows = 1}},
          {"cuda_cluster", cuda(), {.strategy = cluster, .parts = 4}},
          {"cuda_split", cuda(), {.strategy = split, .parts = 3}},
          {"cuda_staged", cuda(), {.as_large = true}},
          {"cuda_staged_lanes", cuda(), {.lanes = 64, .as_large = true}},
          {"cuda_staged_cluster", cuda(), {.strategy = cluster, .parts = 4, .as_large = true}},
          {"cuda_staged_split", cuda(), {.strategy = split, .parts = 3, .as_large = true}},
          {"cuda_looping", cuda(), {.blocks = 2, .as_large = true}},
          {"cuda_looping_cluster", cuda(), {.strategy = cluster, .parts = 2, .blocks = 4, .as_large = true}},
          {"cuda_staged_portable", cuda(), {.portable = true, .as_large = true}},
          {"cuda_portable", cuda(), {.portable = true}},
          {"cuda_portable_split", cuda(), {.strategy = split, .parts = 5, .portable = true}}};
}

std::ostream& operator<<(std::ostream& stream, const Backend& backend) { return stream << backend.name; }

std::ostream& operator<<(std::ostream& stream, const PlanHints& hints) {
  constexpr std::array kStrategies{"automatic", "block", "cluster", "split"};
  return stream << kStrategies.at(static_cast<std::size_t>(hints.strategy)) << " threads=" << hints.threads
                << " lanes=" << hints.lanes << " rows=" << hints.rows << " parts=" << hints.parts
                << " blocks=" << hints.blocks << (hints.portable ? " portable" : "")
                << (hints.as_large ? " as large" : "");
}

double setting(const char* name, double otherwise) {
  const char* text = std::getenv(name);
  return text == nullptr ? otherwise : std::stod(text);
}

void BackendTest::SetUp() {
  if (device().is_cuda() && cuda_device_count() == 0) GTEST_SKIP() << "no GPU";
}

void BackendTest::TearDown() { EXPECT_TRUE(allocator_.guards_intact()); }

Context BackendTest::context() {
  Context context;
  context.allocator = &allocator_;
  context.hints = GetParam().hints;
  return context;
}

testing::AssertionResult holds(const View& result, const Values& expected, double relative_error) {
  const Values values = values_of(result);
  if (values.size() != expected.size()) {
    return testing::AssertionFailure() << values.size() << " elements, expected " << expected.size();
  }
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double want = expected[i];
    const bool is_close = std::isfinite(want) && std::abs(values[i] - want) <= relative_error * std::abs(want);
    if (is_close || values[i] == want || (std::isnan(want) && std::isnan(values[i]))) continue;
    return testing::AssertionFailure() << "element " << i << " is " << values[i] << ", expected " << want;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult fails(const std::function<void()>& call, ErrorKind kind, const std::string& start) {
  try {
    call();
  } catch (const Error& error) {
    if (error.kind() == kind && std::string(error.what()).starts_with(start)) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "kind " << static_cast<int>(error.kind()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace sumexp::test
