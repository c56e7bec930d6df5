#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>
#include <vector>

#include "rows/plan/geometry.hpp"
#include "runtime/plan/device_limits.hpp"

// Seeded problems, hints and devices for the GPU's planner, which reads no array.
namespace sumexp::plan {

inline constexpr DeviceLimits kH100{132, 2048, 228 << 10, 227 << 10, 50 << 20, true, 16, 1700};
inline constexpr std::array kDevices = {
    kH100,
    DeviceLimits{170, 1536, 100 << 10, 99 << 10, 96 << 20, true, 8},        // RTX 5090
    DeviceLimits{108, 2048, 164 << 10, 163 << 10, 40 << 20, false},         // A100
    DeviceLimits{80, 2048, 96 << 10, 96 << 10, 6 << 20, false},             // V100
    DeviceLimits{40, 1024, 64 << 10, 64 << 10, 4 << 20, false},             // T4
    DeviceLimits{16, 2048, 228 << 10, 227 << 10, 50 << 20, true, 8, 1700},  // shares of an H100
    DeviceLimits{2, 2048, 228 << 10, 227 << 10, 50 << 20, true, 1, 1700},
    DeviceLimits{4, 2048, 228 << 10, 227 << 10, 16 << 10, true, 2},  // for which small problems are large
};

// An address that is never followed.
inline void* fake_address(std::intptr_t address) { return std::bit_cast<void*>(address); }
inline std::intptr_t number_of(const void* pointer) { return std::bit_cast<std::intptr_t>(pointer); }

class Generator {
 public:
  explicit Generator(int seed) : engine_(seed) {}

  int below(int bound) { return static_cast<int>(engine_() % bound); }
  std::int64_t up_to(double most) {
    const double size = std::pow(std::max(most, 1.0), std::uniform_real_distribution<>()(engine_));
    const auto count = static_cast<std::int64_t>(std::llround(size));
    return below(3) == 0 ? power_above(count / 2) : count;
  }

  RowProblem problem(double most_places) {
    RowProblem problem;
    problem.width = problem.settings.length = up_to(most_places);
    for (int d = below(4); d > 0; --d) {
      const std::int64_t rows = up_to(most_places / static_cast<double>(problem.width * problem.rows.product()));
      if (rows > 1) problem.rows.push_back(rows);
    }
    const auto dtype = static_cast<DType>(below(4));
    if (dtype == DType::float64) problem.accumulator = dtype;
    std::vector<int> order(problem.rows.size() + 1);
    std::iota(order.begin(), order.end(), 0);
    if (order.size() > 1 && below(3) == 0) std::swap(order[0], order[1]);
    const bool is_tidy = below(2) == 0;
    for (const Slot slot : {kScores, kFirst, kBias, kMask, kOut}) {
      if (slot != kScores && below(6) < (slot == kOut ? 1 : 5)) continue;
      if (!is_tidy && below(4) == 0) std::shuffle(order.begin(), order.end(), engine_);
      const DType own = slot == kMask ? DType::boolean : below(6) == 0 ? static_cast<DType>(below(4)) : dtype;
      problem.operands[slot] = operand(problem, slot, own, order, is_tidy);
    }
    problem.settings.windowed = below(4) == 0;
    problem.settings.window_begin = -up_to(2 * most_places);
    if (!problem[kOut] && below(2) == 0) problem.op = RowOp::logsumexp;
    if (problem[kOut] && below(4) == 0) problem.op = RowOp::cross_entropy;  // which has the looping kernel
    return problem;
  }

  PlanHints hints() {
    if (below(2) == 0) return {.as_large = below(2) == 0};
    const auto maybe = [&](double most) { return below(2) == 0 ? 0 : static_cast<int>(up_to(most)); };
    return {static_cast<Strategy>(below(4)), maybe(2048), maybe(1024),  maybe(2000), maybe(100),
            below(4) == 0 ? maybe(100) : 0,  false,       below(2) == 0};
  }

 private:
  RowOperand operand(const RowProblem& problem, Slot slot, DType dtype, const std::vector<int>& order, bool is_tidy) {
    RowOperand operand{{nullptr, dtype}, 0, problem.rows};
    std::int64_t stride = !is_tidy && below(8) == 0 ? 2 : 1;
    for (const int dim : order) {
      const bool broadcasts = slot != kOut && below(slot >= kBias ? 3 : 30) == 0;
      const std::int64_t sign = !is_tidy && below(8) == 0 ? -1 : 1;
      (dim == 0 ? operand.axis_stride : operand.strides[dim - 1]) = broadcasts ? 0 : sign * stride;
      if (!broadcasts) stride *= extent_of(problem, dim) + (!is_tidy && below(3) == 0 ? below(9) : 0);
    }
    operand.data = fake_address((std::intptr_t{slot + 1} << 48) + (is_tidy ? 0 : below(16) * size_of(dtype)));
    return operand;
  }

  std::mt19937_64 engine_;
};

}  // namespace sumexp::plan
