#include "rows/plan/box_layout.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>

#include "core/layout.hpp"

namespace sumexp::plan {
namespace {

// What a warp reads at a time: a piece of so many bytes from each of some successive runs.
struct WarpRead {
  int piece = 0;
  int runs = 1;
};

// The least pitch from `bytes` up that agrees with `global_stride` modulo 16, and puts the pieces into different banks.
int pitch_for(int bytes, std::int64_t global_stride, WarpRead read) {
  constexpr int kLine = kBanks * kBankBytes;
  const int piece = std::max(read.piece, kPacketBytes);
  const auto is_spread = [&](int pitch) {
    if (read.runs == 1 || piece >= kLine) return true;
    if (read.runs == 2 && piece < kLine / 2) return pitch % kLine >= piece && pitch % kLine <= kLine - piece;
    return (pitch & (2 * piece - kPacketBytes)) == piece;
  };
  int pitch = bytes + static_cast<int>((global_stride - bytes) & (kPacketBytes - 1));
  while (!is_spread(pitch)) pitch += kPacketBytes;
  return pitch;
}

class Stager {
 public:
  Stager(const TilePlan& plan, const DeviceLimits& limits) : plan_(plan), limits_(limits) {}

  [[nodiscard]] Staging stage(Slot slot, int run_dims) const {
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
      if (next > 0 && (next == run_dims || plan_.tile_counts[dims[next - 1]].divisor() > 1)) break;
      staging.run_dims |= 1 << dims[next];
      staging.strides[dims[next]] = run * staging.element_bytes;
      run *= plan_.extents[dims[next]];
    }
    choose_method(staging, run * staging.element_bytes);

    staging.aligned = is_aligned(staging, slot, run);
    // Reads of unaligned runs spill into the rest of their first and last packets.
    const bool spills = next < rank && !staging.aligned && staging.method != CopyMethod::elements;
    staging.bytes = run * staging.element_bytes + (spills ? kPacketBytes - staging.element_bytes : 0);
    int runs = 1;
    for (int loop = 0; next < rank; ++loop, ++next) {
      const int d = dims[next];
      // Elements need no alignment, so an odd pitch spreads them over the banks at less cost.
      staging.strides[d] = staging.method == CopyMethod::elements && !plan_.maskless_groups.folds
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
    staging.bytes = round_up(staging.bytes + kPacketBytes - staging.element_bytes, kPacketBytes);
    staging.lane_step = staging.strides[kAxis] * plan_.map.lanes();
    share_out(staging, slot, run, runs);
    return staging;
  }

 private:
  [[nodiscard]] std::int64_t stride(Slot slot, int dim) const { return plan_.strides[dim][slot]; }

  [[nodiscard]] WarpRead warp_read(const Staging& staging) const {
    const int lanes = 1 << plan_.map.warp_lane_bits;
    if ((staging.run_dims >> kAxis & 1) == 0) return {kWarp / lanes * staging.element_bytes, lanes};
    return {lanes * (plan_.maskless_groups.folds ? kGroup : 1) * staging.element_bytes, kWarp / lanes};
  }

  void choose_method(Staging& staging, int run_bytes) const {
    const bool is_contiguous = std::abs(staging.element_stride) == staging.element_bytes;
    const bool is_short = run_bytes < 3 * kPacketBytes && run_bytes % kPacketBytes != 0;
    staging.method = !is_contiguous || is_short                           ? CopyMethod::elements
                     : limits_.has_sm90_features && run_bytes >= kLongRun ? CopyMethod::bulk
                                                                          : CopyMethod::packets;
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
    for (int d = 0; d < plan_.rank; ++d) bits |= plan_.tile_counts[d].divisor() > 1 ? plan_.tile_stride(d, slot) : 0;
    return bits % kPacketBytes == 0;
  }

  // Shares the copying out among the threads.
  void share_out(Staging& staging, Slot slot, int run, int runs) const {
    const auto count = [&](const Staging::Loop& loop) { return loop.dim < 0 ? 1 : plan_.extents[loop.dim]; };
    if (count(staging.loops[1]) > count(staging.loops[0])) std::swap(staging.loops[0], staging.loops[1]);
    staging.first_loop = FastDivisor(count(staging.loops[0]));
    const int packets = ceil_div(
        run * staging.element_bytes + (staging.aligned ? 0 : kPacketBytes - staging.element_bytes), kPacketBytes);
    staging.run_threads = FastDivisor(std::min(packets, plan_.map.threads));
    staging.runs_at_once = plan_.map.threads / staging.run_threads.divisor();
    const int loose = staging.method == CopyMethod::elements ? run
                      : staging.aligned || slot != kOut      ? 0
                                                             : 2 * kPacketBytes / staging.element_bytes;
    staging.elements_a_run = FastDivisor(std::max(loose, 1));
    staging.loose_elements = loose * runs;
  }

  const TilePlan& plan_;
  const DeviceLimits& limits_;
};

}  // namespace

Staging lay_out_box(const TilePlan& plan, Slot slot, int run_dims, const DeviceLimits& limits) {
  return Stager(plan, limits).stage(slot, run_dims);
}

int bank_cost(const TilePlan& plan, const Staging& staging) {
  const int places = plan.groups.folds ? kGroup : 1;
  const int access_bytes = std::clamp(places * staging.element_bytes, kBankBytes, kPacketBytes);
  const int together = kBanks * kBankBytes / access_bytes;  // threads served in one turn at best
  std::array<int, kBanks> last_unit{};
  std::array<int, kBanks> turns{};
  for (int thread = 0; thread < together; ++thread) {
    const auto [outer, inner] = plan.inner_rows.divide(plan.map.team_of(thread));
    const int byte = inner * staging.strides[kInner] + outer * staging.strides[kOuter] +
                     plan.map.lane_of(thread) * places * staging.strides[kAxis];
    const int unit = byte >> std::countr_zero(static_cast<unsigned>(access_bytes));
    const int bank = unit & (together - 1);
    if (turns[bank] == 0 || last_unit[bank] != unit) ++turns[bank];
    last_unit[bank] = unit;
  }
  const int most = *std::max_element(turns.begin(), turns.end());
  return plan.groups.folds && staging.element_bytes == 2 ? ceil_div(most, 2) : most;
}

}  // namespace sumexp::plan
