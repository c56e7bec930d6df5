#pragma once

#include <cstdlib>
#include <optional>

#include "runtime/plan/bits_to_cover.hpp"
#include "select/plan/topk_plan.hpp"
#include "select/plan/topk_rows.hpp"

namespace sumexp::plan {

// Holds the tuning of top-k. Sizes are powers of two, and mostly go by their bits.
class TopkPlanner {
 public:
  TopkPlanner(const RowProblem& problem, const Selection& selection, const DeviceLimits& limits,
              const PlanHints& hints);

  [[nodiscard]] TopkPlan plan() const;

 private:
  using int64_t = std::int64_t;

  static constexpr int kWarpBits = 5;

  static int hinted_bits(int hint, int otherwise) { return hint > 0 ? bits_to_cover(hint) : otherwise; }

  // Unscored places are read at steps of less than 2^31 bytes.
  [[nodiscard]] int stride_bits() const { return bits_to_cover(std::abs(x_.axis_stride) * size_of(x_.dtype) + 1); }

  // How many threads, as a power of two, each of `tasks` needs to keep the GPU busy.
  [[nodiscard]] int bits_to_fill(int64_t tasks) const {
    return hints_.as_large ? 0 : bits_to_cover(int64_t{limits_.multiprocessors} * 256 / tasks);
  }

  [[nodiscard]] int thread_bits(int usual, int least) const {
    return std::clamp(hinted_bits(hints_.threads, usual), std::max(kWarpBits, least), bits_to_cover(kMostTopkThreads));
  }

  [[nodiscard]] bool has_short_rows() const;
  [[nodiscard]] Prefetch plan_prefetch(int blocks, int resident) const;

  // In topk_short_rows.cpp. None if they do not fit.
  [[nodiscard]] std::optional<ShortRows> short_rows() const;
  void plan_networks(ShortRows& plan) const;
  [[nodiscard]] bool plan_blocks(ShortRows& plan) const;
  void plan_overlap(ShortRows& plan) const;

  // In topk_long_rows.cpp.
  [[nodiscard]] LongRows long_rows() const;
  [[nodiscard]] int wanted_section_bits() const;
  void plan_selection(LongRows& plan) const;
  void plan_sort(LongRows& plan) const;

  const DeviceLimits& limits_;
  const PlanHints& hints_;
  const RowOperand& x_;
  const RowOperand& result_;
  bool rotates_;
  const Dims& shape_;
  int64_t width_;
  int64_t rows_;
  int64_t k_;
  int64_t neighbours_;  // rows that lie between a row's places in memory
  HeldType held_{};
  int accumulator_bytes_ = 0;
};

}  // namespace sumexp::plan
