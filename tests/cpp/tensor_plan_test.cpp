// The GPU's plans for elementwise work and matmul, checked on the host.
#include <gtest/gtest.h>

#include <array>
#include <map>
#include <random>

#include "core/index_walk.hpp"
#include "core/layout.hpp"
#include "tensor/plan/map_plan.hpp"
#include "tensor/plan/matmul_plan.hpp"

namespace sumexp::plan {
namespace {

using Pairs = std::multimap<std::int64_t, std::int64_t>;  // from a result's offset to its input's

alignas(256) std::array<std::byte, 16> memory;  // gives addresses, and is never read

// Follows the kernels' own index functions.
Pairs replay(const MapPlan& plan) {
  const MapArguments& arguments = plan.arguments;
  Pairs pairs;
  const auto visit_vectors = [&](unsigned block, unsigned thread) {
    for (int i = 0; i < kVectorsPerThread * plan.width; ++i) {
      const std::uint32_t first = arguments.position(block, thread, plan.threads, i / plan.width, plan.width);
      const std::uint32_t position = first + i % plan.width * arguments.element_step;
      const auto offset = [&](const KernelOperand& operand) {
        if (operand.access == Access::element) return operand.indexer(position);
        EXPECT_TRUE(operand.access == Access::repeat || operand.indexer(first) % plan.width == 0);
        return operand.indexer(first) + (operand.access == Access::vector ? i % plan.width : 0);
      };
      if (position < arguments.count) pairs.emplace(offset(arguments.operands[0]), offset(arguments.operands[1]));
    }
  };
  const auto visit_square = [&](std::uint32_t outer, Point within) {
    const Point corner = arguments.corner(outer);
    if (corner.x + within.x >= arguments.extent.x || corner.y + within.y >= arguments.extent.y) return;
    for (int i = 0; i < plan.width * plan.width; ++i) {
      const std::int64_t x = (corner.x + within.x) * plan.width + i % plan.width;
      const std::int64_t y = (corner.y + within.y) * plan.width + i / plan.width;
      const auto offset = [&](const KernelOperand& operand) {
        return operand.indexer(outer) + x * operand.x_stride + y * operand.y_stride;
      };
      pairs.emplace(offset(arguments.operands[0]), offset(arguments.operands[1]));
    }
  };
  for (unsigned i = 0; i < plan.blocks * plan.threads; ++i) {
    const unsigned block = i / plan.threads;
    const unsigned thread = i % plan.threads;
    if (plan.strategy == MapStrategy::vectors) visit_vectors(block, thread);
    if (plan.strategy == MapStrategy::squares) visit_square(block, arguments.square_of(thread));
    for (int n = 0; plan.strategy == MapStrategy::tiles && n < tile_elements_per_thread(plan.element_bytes); ++n) {
      visit_square(block, arguments.in_tile(n * plan.threads + thread, false));
    }
  }
  return pairs;
}

MapProblem copy_of(const Dims& shape, const Dims& strides, DType dtype) {
  const Buffer buffer{memory.data(), dtype};
  return canonical_map({{}, {}, shape, {MapOperand{buffer, View::c_strides(shape)}, MapOperand{buffer, strides}}});
}

TEST(MapPlans, CoverEachElementOnce) {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): the same cases on every run
  constexpr std::array kSizes{1, 2, 3, 8, 16, 17, 40};
  std::map<MapStrategy, int> seen;
  for (int trial = 0; trial < 400; ++trial) {
    Dims shape;
    Dims order;
    for (int d = 0; d < 3; ++d) {
      shape.push_back(kSizes.at(random() % kSizes.size()));
      order.push_back(static_cast<std::int64_t>(1 + random() % 9));
    }
    Dims strides = dense_strides(shape, order);
    if (trial % 3 == 0) strides[static_cast<int>(random() % 3)] *= static_cast<std::int64_t>(random() % 4) - 1;
    const MapProblem problem = copy_of(shape, strides, static_cast<DType>(random() % 5));
    Pairs expected;
    for_each_index(problem.shape, 0, problem.shape.product(), [&](const Dims& index) {
      expected.emplace(offset_of(index, problem.operands[0].strides), offset_of(index, problem.operands[1].strides));
    });
    const MapPlan plan = plan_map(problem, {.threads = trial % 2 * 64, .lanes = trial % 5 * 4});
    ASSERT_EQ(replay(plan), expected) << shape << strides << plan;
    EXPECT_LE(plan.threads, 256);
    EXPECT_LE(plan.shared_bytes, 48 << 10);
    ++seen[plan.strategy];
  }
  EXPECT_EQ(seen.size(), 3);
}

TEST(MapPlans, SplitWhatDoesNotFit31Bits) {
  for (const MapProblem& problem :
       {copy_of({70001, 70003}, {1, 70001}, DType::int8), copy_of({3, 5}, {1LL << 33, -1}, DType::float32)}) {
    std::int64_t elements = 0;
    for_each_part(problem, [&](const MapProblem& part) {
      elements += part.shape.product();
      const Dims& strides = part.operands[1].strides;
      EXPECT_LT((part.shape[0] - 1) * std::abs(strides[0]) + (part.shape[1] - 1) * std::abs(strides[1]), 1LL << 31);
      EXPECT_LT(part.shape.product(), 1LL << 31);
    });
    EXPECT_EQ(elements, problem.shape.product());
  }
}

TEST(MatmulPlans, FitASmallGpu) {
  const DeviceLimits turing{40, 1024, 64 << 10, 64 << 10, 4 << 20, false};
  for (const DType dtype : {DType::float16, DType::float32, DType::float64}) {
    for (const std::int64_t m : {1, 3, 8}) {
      for (const std::int64_t n : {8, 40, 768, 100000}) {
        const auto matrix = [&](std::int64_t pitch) { return MatrixOperand{{memory.data(), dtype}, pitch, 1, {}}; };
        const MatmulProblem problem{m, n, 4000, {}, matrix(4000), matrix(n), matrix(n), {}};
        const MatmulPlan plan = plan_matmul(problem, turing, {.strategy = PlanHints::Strategy::split});
        ASSERT_EQ(plan.strategy, MatmulStrategy::rows);
        EXPECT_LE(plan.shared_bytes, turing.shared_bytes_per_block) << problem;
        EXPECT_TRUE(plan.threads <= 512 && plan.threads % 32 == 0) << problem;
        EXPECT_GE(plan.blocks * plan.width << plan.arguments.lane_bits, n) << problem;
      }
    }
  }
}

}  // namespace
}  // namespace sumexp::plan
