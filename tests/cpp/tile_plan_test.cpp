// Replays the tile kernel's index arithmetic on the host, with addresses standing in for values.
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "core/layout.hpp"
#include "rows/plan/copy_index.hpp"
#include "rows/plan/pack_index.hpp"
#include "rows/plan/row_plan.hpp"
#include "rows/row_ops.hpp"
#include "support/row_problems.hpp"

namespace sumexp::plan {
namespace {

void expect_within_limits(const TilePlan& plan, const DeviceLimits& limits) {
  EXPECT_GE(plan.blocks, 1);
  EXPECT_TRUE(plan.map.threads % kWarp == 0 && plan.map.threads <= most_threads(plan.kernel) && plan.map.teams >= 1);
  EXPECT_LE(plan.shared_bytes, limits.shared_bytes_per_block);
  const bool exchanges = plan.merges_parts() || plan.map.warp_lane_bits < plan.map.lane_bits;
  const int share = ceil_div(plan.extents[kAxis], plan.map.lanes());
  EXPECT_TRUE((plan.kernel != KernelKind::direct && plan.kernel != KernelKind::narrow) || share <= kMostHeld);
  EXPECT_TRUE(plan.kernel != KernelKind::narrow ||
              (plan.map.lanes() == 1 && plan.map.teams == plan.map.threads && plan.tile_counts[kAxis].divisor() == 1));
  EXPECT_TRUE(is_staged(plan.kernel) || (plan.rows <= plan.map.teams && plan.rank == kTileDims));
  EXPECT_TRUE(!exchanges || plan.rows <= plan.map.teams);
  EXPECT_TRUE(plan.parts != Parts::cluster || plan.tile_counts[kAxis].divisor() <= limits.largest_cluster);
  EXPECT_TRUE(plan.parts != Parts::cluster || plan.blocks % plan.tile_counts[kAxis].divisor() == 0);
  EXPECT_TRUE(plan.kernel == KernelKind::looping || plan.blocks == plan.tiles);
  for (const Staging& staging : plan.staging)
    EXPECT_TRUE(staging.method != CopyMethod::bulk || limits.has_sm90_features);
}

std::intptr_t address_of(const TilePlan& plan, const std::byte* origin, int slot, const RowPosition& row,
                         std::int64_t place) {
  return number_of(origin) + place * plan.strides[kAxis][slot] + row.inner * plan.strides[kInner][slot] +
         row.outer * plan.strides[kOuter][slot];
}

// Like Block::replay, for the kernels that stage nothing.
std::int64_t replay_directly(const TilePlan& plan, int block, std::vector<std::intptr_t>& written) {
  std::int64_t places = 0;
  for (int thread = 0; thread < plan.map.threads; ++thread) {
    const DirectRow row = locate_directly(plan, block, plan.map.team_of(thread));
    for (int place = plan.map.lane_of(thread); place < row.places && row.position.exists;
         place += plan.map.lanes(), ++places) {
      const std::int64_t in_row = std::int64_t{row.part} * plan.extents[kAxis] + place;
      if (plan.has(kOut)) written.push_back(address_of(plan, plan.data[kOut], kOut, row.position, in_row));
    }
  }
  return places;
}

// One block. Each staged byte holds the global address that it came from or is meant for.
class Block {
 public:
  Block(const TilePlan& plan, int block, Generator& generator)
      : plan_(plan), shared_(plan.shared_bytes), ranges_(plan.rows) {
    for (int slot = 0; slot < kSlots; ++slot) locate(plan, block, slot, tile_);
    for (Range& range : ranges_) {
      const int end = plan.clips ? generator.below(tile_.extents[kAxis] + 1) : tile_.extents[kAxis];
      range = {plan.scans_mask ? generator.below(end + 1) : 0, end};
    }
  }

  // Returns how many places its lanes took or had hidden, and lists the elements of kOut that it wrote.
  std::int64_t replay(std::vector<std::intptr_t>& written) {
    for (int slot = 0; slot < kOut; ++slot) {
      copy<true>(slot, [&](std::intptr_t global, int shared) { shared_.at(shared) = global; });
    }
    std::int64_t places = 0;
    for (int thread = 0; thread < plan_.map.threads; ++thread) {
      for (int row = plan_.map.team_of(thread); row < plan_.rows; row += plan_.map.teams) {
        places += take_row(row, plan_.map.lane_of(thread));
      }
    }
    if (plan_.staging[kOut].method == CopyMethod::direct)
      written.insert(written.end(), emitted_.begin(), emitted_.end());
    copy<false>(kOut, [&](std::intptr_t global, int shared) {
      faults_ += shared_.at(shared) != global ? 1 : 0;
      written.push_back(global);
    });
    EXPECT_EQ(faults_, 0);
    return places;
  }

 private:
  template <bool kLoads, class Move>
  void copy(int slot, Move move) {
    const Staging& staging = plan_.staging[slot];
    const Box& box = tile_.boxes[slot];
    const auto span = [&](const std::byte* global, int shared, int bytes, int alignment) {
      faults_ += (number_of(global) | shared | (kLoads ? 0 : bytes)) % alignment != 0 ? 1 : 0;
      // A read may fill the rest of its last packet too.
      faults_ += kLoads && number_of(global) + bytes > number_of(plan_.data[slot]) + staging.reach ? 1 : 0;
      const int filled = round_up(bytes, alignment);
      faults_ += shared < staging.offset || shared + filled > staging.offset + staging.bytes ? 1 : 0;
      for (int i = 0; i < filled; i += staging.element_bytes) {
        faults_ += kLoads && shared_.at(shared + i) != 0 ? 1 : 0;
        move(i < bytes ? number_of(global) + i : -1, shared + i);
      }
    };
    const auto packets = [&](const std::byte* global, int shared, int bytes) {
      span(global, shared, bytes, kPacketBytes);
    };
    const int threads = plan_.map.threads;
    for (int thread = 0; thread < threads; ++thread) {
      if (staging.method == CopyMethod::bulk)
        for_each_bulk<kLoads>(staging, box, ranges_.data(), thread, threads, packets);
      if (staging.method == CopyMethod::packets) for_each_packet<kLoads>(staging, box, ranges_.data(), thread, packets);
    }
    for (int index = 0; index < staging.loose_elements; ++index) {
      const Element element = loose_element<kLoads>(staging, box, index);
      if (element.global != nullptr) span(element.global, element.shared, staging.element_bytes, staging.element_bytes);
    }
  }

  [[nodiscard]] int staged_at(int slot, const RowPosition& row, int place) const {
    const Staging& staging = plan_.staging[slot];
    return tile_.boxes[slot].origin + row_offset(staging, row) + place * staging.strides[kAxis];
  }

  // Reads the operands from `first_slot` on, and writes kOut if it lies below `end_slot`.
  void visit_place(const RowPosition& row, int place, int first_slot, int end_slot, bool starts_group) {
    for (int slot = first_slot; slot < end_slot; ++slot) {
      if (!plan_.has(static_cast<Slot>(slot)) || (slot == kMask && drops_mask_)) continue;
      const std::intptr_t global = address_of(plan_, tile_.origins[slot], slot, row, place);
      const int shared = staged_at(slot, row, place);
      faults_ +=
          starts_group &&
                  (plan_.staging[slot].bytes == 0 ? global : shared) % (kGroup * plan_.staging[slot].element_bytes) != 0
              ? 1
              : 0;
      faults_ += slot != kOut && shared_.at(shared) != global ? 1 : 0;
      if (slot == kOut) emitted_.push_back(global);
      if (slot == kOut && plan_.staging[kOut].bytes != 0) shared_.at(shared) = global;
    }
  }

  int pass(const RowPosition& row, int lane, Range range, bool groups, int first_slot, int end_slot) {
    int places = 0;
    const auto take = [&]<int N>(PackSize<N>, int first) {
      for (int i = 0; i < N; ++i, ++places) {
        const int place = first + place_in_pack(groups, plan_.map.lane_bits, i);
        faults_ += place < range.begin || place >= range.end ? 1 : 0;
        visit_place(row, place, first_slot, end_slot, groups && N >= kGroup && i % kGroup == 0);
      }
    };
    const int phase = staged_at(kScores, row, 0) / plan_.staging[kScores].element_bytes;
    groups ? for_each_pack_of_groups<16>(plan_.map.lane_bits, lane, range, phase, take)
           : for_each_pack<16>(plan_.map.lane_bits, lane, range, take);
    return places;
  }

  int take_row(int index, int lane) {
    const RowPosition row = position_of(plan_, tile_.extents, index);
    if (!row.exists) return 0;
    const Range range = ranges_.at(static_cast<std::size_t>(index) * plan_.range_stride);
    drops_mask_ = plan_.scans_mask && index % 2 == 0;
    const Grouping groups = drops_mask_ ? plan_.maskless_groups : plan_.groups;
    int places = pass(row, lane, range, groups.folds, 0, kOut);
    pass(row, lane, range, groups.emits, 0, kPlaceSlots);
    for (const Range hidden : {Range{0, range.begin}, Range{range.end, tile_.extents[kAxis]}}) {
      places += pass(row, lane, hidden, groups.emits, kOut, kPlaceSlots);
    }
    return places;
  }

  const TilePlan& plan_;
  Tile tile_{};
  std::vector<std::intptr_t> shared_;
  std::vector<std::intptr_t> emitted_;
  std::vector<Range> ranges_;
  bool drops_mask_ = false;
  int faults_ = 0;
};

std::vector<std::intptr_t> sorted_addresses(const RowProblem& problem, Slot slot) {
  Dims shape = problem.rows;
  Dims strides = problem[slot].strides;
  shape.push_back(problem.width);
  strides.push_back(problem[slot].axis_stride);
  std::vector<std::intptr_t> addresses;
  for_each_offset(shape, strides, [&](std::int64_t offset) {
    addresses.push_back(number_of(problem[slot].data) + offset * size_of(problem[slot].dtype));
  });
  std::ranges::sort(addresses);
  return addresses;
}

TEST(TilePlan, TakesEachPlaceOnceAndWritesEachResultOnce) {
  for (int seed = 0; seed < 3000 && !HasFailure(); ++seed) {
    Generator generator(seed);
    const RowProblem problem = generator.problem(seed % 10 == 0 ? 2e5 : 1e4);
    const DeviceLimits& limits = kDevices.at(generator.below(2) * generator.below(kDevices.size()));
    const RowPlan row_plan(problem, limits, generator.hints());
    SCOPED_TRACE(testing::Message() << "seed " << seed << '\n' << row_plan.describe());
    std::vector<std::intptr_t> written;
    row_plan.launches().for_each(problem, fake_address(16), [&](const TilePlan& plan) {
      expect_within_limits(plan, limits);
      if (plan.parts == Parts::of_states) return;
      std::int64_t places = 0;
      for (int block = 0; block < plan.tiles && !HasFailure(); ++block) {
        places += !is_staged(plan.kernel) ? replay_directly(plan, block, written)
                                          : Block(plan, block, generator).replay(written);
      }
      EXPECT_EQ(places, problem.width * problem.rows.product());
    });
    std::ranges::sort(written);
    EXPECT_TRUE(!problem[kOut] || written == sorted_addresses(problem, kOut));
  }
}

TEST(TilePlan, StaysWithinEachDevicesLimitsAndItsScratch) {
  for (int seed = 0; seed < 20000 && !HasFailure(); ++seed) {
    Generator generator(seed);
    const RowProblem problem = generator.problem(seed % 2 == 0 ? 4e9 : 1e7);
    const DeviceLimits& limits = kDevices.at(seed % kDevices.size());
    const RowPlan row_plan(problem, limits, seed % 2 == 0 ? PlanHints{} : generator.hints());
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const int state_bytes = ops::state_fields(problem.op) * size_of(problem.accumulator);
    row_plan.launches().for_each(problem, fake_address(16), [&](const TilePlan& plan) {
      expect_within_limits(plan, limits);
      if (!plan.has(kStatesOut)) return;
      const std::int64_t end =
          number_of(plan.data[kStatesOut]) + plan.tile_counts[kAxis].divisor() * problem.rows.product() * state_bytes;
      EXPECT_LE(end, 16 + row_plan.launches().scratch_bytes());
    });
  }
}

TEST(TilePlan, PartialStatesStayUnderOnePercentOfADenseInput) {
  for (int seed = 0; seed < 5000; ++seed) {
    Generator generator(seed);
    RowProblem problem;
    problem.op = seed % 2 == 0 ? RowOp::log_softmax : RowOp::softmax;
    problem.width = problem.settings.length = generator.up_to(1e8);
    problem.rows = {generator.up_to(4e9 / static_cast<double>(problem.width)) + 1};
    const bool columns = seed % 4 < 2;
    problem.operands[kScores] = problem.operands[kOut] = {
        {fake_address(256), DType::bfloat16}, columns ? problem.rows[0] : 1, {columns ? 1 : problem.width}};
    const RowPlan row_plan(problem, kDevices.at(seed % kDevices.size()), {});
    ASSERT_LE(row_plan.launches().scratch_bytes(), problem.width * problem.rows[0] * 2 / 100 + (4 << 20))
        << row_plan.describe();
  }
}

TEST(TilePlan, ABackwardPassThatMayEndAtOnceStartsFewBlocks) {
  RowProblem problem;
  problem.op = RowOp::cross_entropy;
  problem.width = problem.settings.length = 50257;
  problem.rows = {8192};
  problem.operands[kScores] = problem.operands[kOut] = {{fake_address(256), DType::bfloat16}, 1, {problem.width}};
  for (const bool may_end : {false, true}) {
    problem.settings.skip_if_unit_upstream = may_end;
    RowPlan(problem, kH100, {}).launches().for_each(problem, nullptr, [&](const TilePlan& plan) {
      EXPECT_EQ(plan.kernel == KernelKind::looping, may_end);
      EXPECT_EQ(plan.blocks < plan.tiles / 4, may_end);
    });
  }
}

TEST(FastDivisor, MatchesDivision) {
  Generator generator(0);
  for (int i = 0; i < 100000; ++i) {
    const auto divisor = static_cast<int>(generator.up_to(1.07e9));
    const int number = i % 2 == 0 ? 0x7fffffff - generator.below(divisor) : generator.below(0x7fffffff);
    const auto [quotient, remainder] = FastDivisor(divisor).divide(number);
    ASSERT_TRUE(quotient == number / divisor && remainder == number % divisor) << number << " / " << divisor;
  }
}

}  // namespace
}  // namespace sumexp::plan
