// Orders of places that are hard on a selection, and the GPU's plans. Random problems are in softmax_property_test.cpp.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <random>

#include "select/plan/topk_plan.hpp"
#include "select/plan/topk_rows.hpp"
#include "support/backends.hpp"
#include "support/reference.hpp"

namespace sumexp::test {
namespace {

class TopKOrder : public BackendTest {
 protected:
  static void expect_stable_order(const Array& x, std::int64_t k, const Context& context) {
    const Values values = x.assigned();
    Values order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](double i) {
      const double value = values[static_cast<std::size_t>(i)];
      return std::pair(std::isnan(value), std::isnan(value) ? 0 : value);
    });
    order.resize(k);
    EXPECT_TRUE(holds(topk_softmax(x, {.k = k}, {}, context).indices, order, 0))
        << x.dtype() << x.shape() << " k=" << k;
  }
};
SUMEXP_TEST_ON(every_device(), TopKOrder);

TEST_P(TopKOrder, SortedEqualAndPeriodicRows) {
  const std::vector<double (*)(int)> patterns = {
      [](int i) { return i / 64.0; },         [](int i) { return -i / 64.0; },
      [](int /*i*/) { return 1.0; },          [](int i) { return i % 8192 / 64.0; },
      [](int i) { return i / 32 % 32 + 0.; }, [](int i) { return i % 1000 == 999 ? 0 : -kInf; },
  };
  for (const int width : {300, 40'000}) {
    for (const auto pattern : patterns) {
      Values values(width);
      for (int i = 0; i < width; ++i) values[i] = pattern(i);
      for (const DType dtype : {DType::bfloat16, DType::float32, DType::float64}) {
        const Array x = array({width}, values, dtype);
        for (const std::int64_t k : {1, 3, 40, 256, 300}) expect_stable_order(x, k, context());
      }
    }
  }
}

TEST_P(TopKOrder, NanOfEitherSignComesFirstAndZerosAreEqual) {
  for (const int width : {9, 300, 40'000}) {
    Values values(width, -1);
    values[1] = -0.0;
    values[2] = kInf;
    values[width / 2] = -kNan;
    values[width - 2] = 0;
    values[width - 1] = kNan;
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64}) {
      expect_stable_order(array({width}, values, dtype), 6, context());
    }
  }
}

RowProblem dense_problem(std::int64_t width, const Dims& rows, DType dtype, bool is_strided) {
  RowProblem problem;
  problem.accumulator = dtype == DType::float64 ? dtype : DType::float32;
  problem.width = problem.settings.length = width;
  problem.rows = rows;
  problem.operands[kScores] = problem.operands[kResult] = {{std::bit_cast<void*>(std::intptr_t{256}), dtype},
                                                           is_strided ? rows[0] : 1,
                                                           {is_strided ? 1 : width, width * rows[0]}};
  return problem;
}

TEST(TopKPlans, FitASmallGpuAndTakeLittleScratch) {
  const plan::DeviceLimits turing{40, 1024, 64 << 10, 64 << 10, 4 << 20, false};
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same cases on every run
  const auto up_to = [&](double most) {
    return static_cast<std::int64_t>(std::pow(most, std::uniform_real_distribution<>()(random)));
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const std::int64_t width = up_to(1e7);
    const std::int64_t inner = 1 + up_to(4e9 / static_cast<double>(width));
    const Dims rows{inner, 1 + up_to(4e9 / static_cast<double>(width * inner))};
    const Selection selection{up_to(static_cast<double>(width))};
    const auto fits = [&](const RowProblem& slice) { return plan::fits_one_topk_plan(slice, selection, turing, {}); };
    std::int64_t planned = 0;
    plan::for_each_slice(dense_problem(width, rows, static_cast<DType>(trial % 4), trial % 3 == 0), fits,
                         [&](const RowProblem& slice) {
                           planned += slice.rows.product();
                           const plan::TopkPlan plan = plan::plan_topk(slice, selection, turing, {});
                           std::visit(
                               [&](const auto& each) {
                                 EXPECT_LE(each.shared_bytes, turing.shared_bytes_per_block) << plan;
                                 EXPECT_TRUE(each.threads % 32 == 0 && each.threads <= plan::kMostTopkThreads) << plan;
                               },
                               plan);
                           const auto* long_rows = std::get_if<plan::LongRows>(&plan);
                           EXPECT_TRUE(long_rows == nullptr ||
                                       long_rows->scratch_bytes <= std::max<std::int64_t>(256 << 20, 100 * width))
                               << plan;
                         });
    ASSERT_EQ(planned, rows.product());
  }
}

TEST(TopKPlans, SlicesKeepEachRowsAddressAndWindow) {
  RowProblem problem = dense_problem(9, {5, 7}, DType::float32, false);
  problem.operands[kScores].strides = {-11, 100};
  problem.operands[kQuery].strides = {1, 0};
  problem.settings.windowed = true;
  std::vector<std::pair<std::int64_t, std::int64_t>> found;
  const auto fits = [](const RowProblem& slice) { return slice.rows.product() <= 3; };
  plan::for_each_slice(problem, fits, [&](const RowProblem& slice) {
    const plan::TopkRows rows(slice, {});
    for (int row = 0; row < rows.count; ++row) {
      EXPECT_EQ(slice.settings.window_begin, slice.settings.window_end);
      found.emplace_back(rows.address_of(row, kScores), slice.settings.window_end + rows.offset_of(row, kQuery));
    }
  });
  ASSERT_EQ(found.size(), 35);
  for (int row = 0; row < 35; ++row) {
    EXPECT_EQ(found[row].first, 256 + 4 * (row / 5 * 100 - row % 5 * 11));
    EXPECT_EQ(found[row].second, row % 5);
  }
}

}  // namespace
}  // namespace sumexp::test
