#include "plan/staging.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "core/layout.hpp"
#include "plan/knob.hpp"

namespace sumexp::plan {
namespace {

constexpr int kBanks = 32;
constexpr int kBankBytes = 4;

// What a warp reads at a time: a piece of so many bytes from each of some successive runs.
struct WarpRead {
  int piece = 0;
  int runs = 1;
};

// The least pitch from `bytes` up that agrees with `global_stride` modulo 16, and puts the pieces into different banks.
int pitch_for(int bytes, std::int64_t global_stride, WarpRead read) {
  constexpr int kLine = kBanks * kBankBytes;
  const int piece = std::max(read.piece, kChunkBytes);
  const auto is_spread = [&](int pitch) {
    if (read.runs == 1 || piece >= kLine) return true;
    if (read.runs == 2 && piece < kLine / 2) return pitch % kLine >= piece && pitch % kLine <= kLine - piece;
    return (pitch & (2 * piece - kChunkBytes)) == piece;
  };
  int pitch = bytes + static_cast<int>((global_stride - bytes) & (kChunkBytes - 1));
  while (!is_spread(pitch)) pitch += kChunkBytes;
  return pitch;
}

// How many times as long the first warp's read of an operand takes as one of single places without bank conflicts.
int bank_cost(const TilePlan& plan, const Staging& staging) {
  const int places = plan.folds_groups ? kGroup : 1;
  const int access_bytes = std::clamp(places * staging.element_bytes, kBankBytes, kChunkBytes);
  const int together = kBanks * kBankBytes / access_bytes;  // threads served in one turn at best
  std::array<int, kBanks> last_unit{};
  std::array<int, kBanks> turns{};
  for (int thread = 0; thread < together; ++thread) {
    const auto [outer, inner] = plan.inner_rows.divide(plan.map.slot_of(thread));
    const int byte = inner * staging.strides[kInner] + outer * staging.strides[kOuter] +
                     plan.map.lane_of(thread) * places * staging.strides[kAxis];
    const int unit = byte >> std::countr_zero(static_cast<unsigned>(access_bytes));
    const int bank = unit & (together - 1);
    if (turns[bank] == 0 || last_unit[bank] != unit) ++turns[bank];
    last_unit[bank] = unit;
  }
  const int most = *std::max_element(turns.begin(), turns.end());
  return plan.folds_groups && staging.element_bytes == 2 ? ceil_div(most, 2) : most;
}

// Groups need every operand's places adjacent, and equally far from a group's boundary in each row.
bool can_take_groups(const TilePlan& plan, const RowProblem& problem, Slot lead, int slots) {
  const auto in_elements = [&](int slot, std::int64_t bytes) {
    return bytes >> std::countr_zero(static_cast<unsigned>(plan.staging[slot].element_bytes));
  };
  const auto first = [&](int slot) { return in_elements(slot, reinterpret_cast<std::intptr_t>(plan.data[slot])); };
  std::int64_t differences = 0;
  std::int64_t misalignment = first(lead) | plan.extents[kAxis];
  for (int slot = 0; slot < slots; ++slot) {
    const RowOperand& operand = problem.operands[slot];
    if (!operand) continue;
    if (operand.axis_stride != 1 || plan.staging[slot].element_bytes * kGroup > kChunkBytes) return false;
    differences |= first(slot) - first(lead);
    for (int d = 0; d < problem.rows.size(); ++d) {
      differences |= operand.strides[d] - problem[lead].strides[d];
      misalignment |= operand.strides[d];
    }
  }
  // Places before the first group and after the last go singly, which only a long share makes up for.
  const int least_share = misalignment % kGroup == 0      ? kGroup
                          : plan.kernel == Kernel::narrow ? kMostHeld + 1
                                                          : knob("GROUP_SHARE", 24);
  return differences % kGroup == 0 && plan.map.lane_shift == 0 &&
         plan.extents[kAxis] >> plan.map.lane_bits >= least_share && knob("GROUPS", 1) != 0;
}

class Stager {
 public:
  Stager(const TilePlan& plan, const DeviceLimits& limits) : plan_(plan), limits_(limits) {}

  // `separate` keeps runs to one dimension, even where more are contiguous.
  [[nodiscard]] Staging stage(Slot slot, bool separate) const {
    Staging staging;
    staging.element_bytes = plan_.staging[slot].element_bytes;
    std::array<int, kTileDims> dims{};  // along which the box varies, by rising stride
    int rank = 0;
    for (int d = 0; d < kTileDims; ++d) {
      if (plan_.extents[d] == 1 || stride(slot, d) == 0) continue;
      int at = rank++;
      for (; at > 0 && std::abs(stride(slot, d)) < std::abs(stride(slot, dims[at - 1])); --at) dims[at] = dims[at - 1];
      dims[at] = d;
    }

    staging.element_stride = rank > 0 ? stride(slot, dims[0]) : staging.element_bytes;
    int run = 1;
    int next = 0;
    for (; next < rank && stride(slot, dims[next]) == run * staging.element_stride; ++next) {
      if (next > 0 && (separate || plan_.grid[dims[next - 1]].divisor() > 1)) break;
      staging.run_dims |= 1 << dims[next];
      staging.strides[dims[next]] = run * staging.element_bytes;
      run *= plan_.extents[dims[next]];
    }
    choose_method(staging, run * staging.element_bytes);

    staging.aligned = is_aligned(staging, slot, run);
    // Reads of unaligned runs spill into the rest of their first and last chunks.
    const bool spills = next < rank && !staging.aligned && staging.method != CopyMethod::elements;
    staging.bytes = run * staging.element_bytes + (spills ? kChunkBytes - staging.element_bytes : 0);
    int runs = 1;
    for (int loop = 0; next < rank; ++loop, ++next) {
      const int d = dims[next];
      // Elements need no alignment, so an odd pitch spreads them over the banks at less cost.
      staging.strides[d] = staging.method == CopyMethod::elements && !plan_.folds_groups
                               ? staging.bytes | staging.element_bytes
                               : pitch_for(staging.bytes, stride(slot, d), loop == 0 ? warp_read(staging) : WarpRead{});
      staging.loops[loop] = {stride(slot, d), staging.strides[d],
                             d == kAxis    ? 0
                             : d == kInner ? 1
                                           : plan_.extents[kInner],
                             d};
      staging.bytes = staging.strides[d] * plan_.extents[d];
      runs *= plan_.extents[d];
    }
    staging.bytes = round_up(staging.bytes + kChunkBytes - staging.element_bytes, kChunkBytes);
    staging.lane_step = staging.strides[kAxis] * plan_.map.lanes();
    share_out(staging, slot, run, runs);
    return staging;
  }

 private:
  [[nodiscard]] std::int64_t stride(Slot slot, int dim) const { return plan_.strides[dim][slot]; }

  [[nodiscard]] WarpRead warp_read(const Staging& staging) const {
    const int lanes = 1 << plan_.map.warp_lane_bits;
    if ((staging.run_dims >> kAxis & 1) == 0) return {kWarp / lanes * staging.element_bytes, lanes};
    return {lanes * (plan_.folds_groups ? kGroup : 1) * staging.element_bytes, kWarp / lanes};
  }

  void choose_method(Staging& staging, int run_bytes) const {
    const bool is_contiguous = std::abs(staging.element_stride) == staging.element_bytes;
    const bool is_short = run_bytes < 3 * kChunkBytes && run_bytes % kChunkBytes != 0;
    staging.method = !is_contiguous || is_short                                    ? CopyMethod::elements
                     : limits_.has_sm90_features && run_bytes >= knob("BULK", 512) ? CopyMethod::bulk
                                                                                   : CopyMethod::chunks;
    staging.reversed = staging.method != CopyMethod::elements && staging.element_stride < 0;
    if (!staging.reversed) return;
    for (int& shared_stride : staging.strides) shared_stride = -shared_stride;
  }

  // Whether every run of every tile starts and ends on a multiple of 16 bytes.
  [[nodiscard]] bool is_aligned(const Staging& staging, Slot slot, int run) const {
    std::int64_t bits =
        reinterpret_cast<std::intptr_t>(plan_.data[slot]) + (staging.reversed ? staging.element_bytes : 0);
    int last_run = 1;
    for (int d = 0; d < kTileDims; ++d) {
      if ((staging.run_dims >> d & 1) != 0) last_run *= plan_.last_extents[d];
    }
    bits |= (run | last_run) * staging.element_bytes;
    for (int d = 0; d < kTileDims; ++d)
      bits |= (staging.run_dims >> d & 1) == 0 && plan_.extents[d] > 1 ? stride(slot, d) : 0;
    for (int d = 0; d < plan_.grid_rank; ++d) bits |= plan_.grid[d].divisor() > 1 ? plan_.grid_strides[d][slot] : 0;
    return bits % kChunkBytes == 0;
  }

  // Shares the copying out among the threads.
  void share_out(Staging& staging, Slot slot, int run, int runs) const {
    const auto count = [&](const Staging::Loop& loop) { return loop.dim < 0 ? 1 : plan_.extents[loop.dim]; };
    if (count(staging.loops[1]) > count(staging.loops[0])) std::swap(staging.loops[0], staging.loops[1]);
    staging.first_loop = FastDivisor(count(staging.loops[0]));
    const unsigned chunks = ceil_div(run * staging.element_bytes, kChunkBytes);
    // A thread that finds an unaligned run's bounds takes several of its chunks.
    const unsigned run_threads = staging.aligned || runs < plan_.map.threads / 2
                                     ? std::bit_ceil(chunks)
                                     : std::max(std::bit_floor(chunks) / knob("RUN_DIV", 2), 2U);
    staging.run_thread_bits = std::countr_zero(std::min<unsigned>(run_threads, plan_.map.threads));
    const int loose = staging.method == CopyMethod::elements ? run
                      : staging.aligned || slot != kOut      ? 0
                                                             : 2 * kChunkBytes / staging.element_bytes;
    staging.elements_a_run = FastDivisor(std::max(loose, 1));
    staging.loose_elements = loose * runs;
  }

  const TilePlan& plan_;
  const DeviceLimits& limits_;
};

// A mask that is not broadcast is as large as what it might save, and would hold up the other reads.
bool has_broadcast_mask(const RowProblem& problem) {
  if (!problem[kMask]) return false;
  for (int d = 0; d <= problem.rows.size(); ++d) {
    if (byte_stride(problem, kMask, d) == 0 && extent_of(problem, d) > 1) return true;
  }
  return false;
}

// Memory moves in sectors of 32 bytes and more, so only longer spans are worth skipping.
bool is_worth_clipping(const RowProblem& problem, const Geometry& geometry) {
  const bool hides_spans = problem[kLengths] || problem.settings.causal || problem.settings.length < problem.width ||
                           has_broadcast_mask(problem);
  const int run_bytes = geometry.extents[geometry.columns ? kInner : kAxis] * size_of(problem.lead().dtype);
  return hides_spans && geometry.kernel == Kernel::lanes &&
         run_bytes >= (geometry.columns ? 64 : knob("CLIP_BYTES", 512));
}

Clip clip_for(const Staging& staging, const TilePlan& plan, bool columns) {
  if (staging.method == CopyMethod::elements || staging.reversed) return Clip::none;
  if (columns) return staging.loops[0].dim == kAxis || staging.loops[1].dim == kAxis ? Clip::whole_runs : Clip::none;
  const auto varies = [&](int d) { return plan.extents[d] == 1 || staging.strides[d] != 0; };
  return staging.run_dims == 1 << kAxis && varies(kInner) && varies(kOuter) ? Clip::within_runs : Clip::none;
}

// A warp's own writes are coalesced if it takes adjacent places or rows. Whole lines leave sooner that way than through
// a box. Shorter pieces still save a second buffer, or the loose ends of many short runs.
bool is_better_emitted_directly(const TilePlan& plan, const Staging& out) {
  const bool columns = plan.map.lane_shift != 0 || (plan.map.lanes() == 1 && (out.run_dims & 1 << kAxis) == 0);
  const int together = std::min(columns ? std::min(plan.map.slots(), plan.extents[kInner]) : plan.map.lanes(), kWarp);
  const int piece = together * (plan.emits_groups ? kGroup : 1) * out.element_bytes;
  const bool is_adjacent = std::abs(plan.strides[columns ? kInner : kAxis][kOut]) == out.element_bytes;
  if (plan.kernel != Kernel::lanes || !is_adjacent || piece < 32) return false;
  const bool has_many_ends = out.loose_elements * 16 > plan.rows * plan.extents[kAxis];
  const bool needs_own_buffer = out.offset == 0 && (plan.rows == 1 || !plan.emits_groups);
  return has_many_ends || needs_own_buffer ||
         piece >= (out.aligned                                  ? knob("DIRECT_OUT", 64)
                   : out.element_bytes >= knob("DIRECT_ODD", 4) ? 512
                                                                : 1000);
}

// Rows of a dense tile may start in the same banks. Lets the warps take them in turn, or returns true to pad them.
bool resolve_bank_conflicts(TilePlan& plan, const Stager& stager, Slot lead) {
  ThreadMap& map = plan.map;
  if (map.lane_shift != 0 || map.lanes() >= kWarp || plan.rows == 1) return false;
  const Staging dense = stager.stage(lead, false);
  int conflicts = bank_cost(plan, dense);
  if (conflicts == 1) return false;
  map.interleave_bits = std::countr_zero(static_cast<unsigned>(map.threads / kWarp));
  const int interleaved = bank_cost(plan, dense);
  // Padding makes each row a run of its own, which costs little if it is aligned or long.
  const int row_bytes = plan.extents[kAxis] * dense.element_bytes;
  const bool can_pad = row_bytes >= 512 || (row_bytes >= 2 * kChunkBytes && row_bytes % kChunkBytes == 0);
  const bool pads = can_pad && std::min(conflicts, interleaved) > (row_bytes >= 512 ? 1 : knob("CONFLICTS", 2));
  if (pads || interleaved >= conflicts) map.interleave_bits = 0;
  return pads;
}

}  // namespace

void plan_staging(TilePlan& plan, const RowProblem& problem, const Geometry& geometry, const DeviceLimits& limits) {
  const Stager stager(plan, limits);
  plan.clips = is_worth_clipping(problem, geometry);
  plan.scans_mask = plan.clips && has_broadcast_mask(problem);
  const Slot lead = problem[kScores] ? kScores : kFirst;
  plan.emits_groups = can_take_groups(plan, problem, lead, kPlaceSlots);
  plan.folds_groups = plan.emits_groups || can_take_groups(plan, problem, lead, kOut);
  plan.shares_mask = plan.scans_mask && (plan.extents[kInner] == 1 || plan.strides[kInner][kMask] == 0) &&
                     (plan.extents[kOuter] == 1 || plan.strides[kOuter][kMask] == 0);
  const bool separate = plan.clips || resolve_bank_conflicts(plan, stager, lead);
  if (plan.clips) {
    plan.range_stride = geometry.columns ? 0 : 1;
    plan.ranges_offset = plan.shared_bytes;
    plan.shared_bytes += round_up((plan.rows + 1) * 2 * static_cast<int>(sizeof(int)), kChunkBytes);
  }

  for (int index = 0; index < kStagedSlots; ++index) {
    const auto slot = static_cast<Slot>(index);
    // What a row has one of is staged too, so that its read does not wait for the places, unless they wait for it.
    if (!problem[slot] || (slot > kOut && (plan.clips || (slot != kTarget && plan.rows < kWarp)))) continue;
    Staging& staging = plan.staging[slot] = stager.stage(slot, separate && slot <= kOut);
    if (slot != kOut) {
      plan.staged_inputs |= 1U << slot;
      if (plan.clips && !(slot == kMask && plan.scans_mask)) staging.clip = clip_for(staging, plan, geometry.columns);
    }
    for (int input = 0; slot == kOut && input < kOut && staging.offset == 0; ++input) {
      const Staging& other = plan.staging[input];
      if (problem.operands[input] && std::ranges::equal(other.strides, staging.strides) &&
          can_share_buffer(problem, static_cast<Slot>(input))) {
        staging.offset = other.offset;
      }
    }
    if (slot == kOut && is_better_emitted_directly(plan, staging)) {
      staging = {.lane_step = staging.lane_step, .element_bytes = staging.element_bytes, .method = CopyMethod::direct};
      continue;
    }
    if (staging.offset != 0) continue;
    // The copy engine writes whole lines of shared memory fastest.
    staging.offset = round_up(plan.shared_bytes, kBanks * kBankBytes);
    plan.shared_bytes = staging.offset + staging.bytes;
  }
}

}  // namespace sumexp::plan
