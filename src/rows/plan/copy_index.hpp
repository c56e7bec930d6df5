#pragma once

#include "rows/plan/tile_index.hpp"

// Which bytes of a box each thread copies. Tests replay this on the host.
namespace sumexp::plan {

// Bytes [begin, end) of a run are wanted.
struct Run {
  std::byte* global;
  int shared;
  int begin;
  int end;

  // The nearest multiples of 16 bytes in memory.
  [[nodiscard]] SUMEXP_INLINE int round_down(int byte) const { return byte - ((shared + byte) & (kPacketBytes - 1)); }
  [[nodiscard]] SUMEXP_INLINE int round_up(int byte) const { return round_down(byte + kPacketBytes - 1); }
};

SUMEXP_INLINE Run whole_run(const Staging& staging, const Box& box, int i, int j) {
  const auto& [first, second] = staging.loops;
  return {box.global + j * second.global_stride + i * first.global_stride,
          box.shared + j * second.shared_stride + i * first.shared_stride, 0, box.run_bytes};
}

// The packets of a run that a copy moves. A read starts at the packet that has the first wanted byte, since allocations
// are aligned, and ends exactly. A write leaves partial packets to loose_element.
template <bool kLoads>
SUMEXP_INLINE Run packets_of_run(const Staging& staging, const Box& box, const Range* ranges, int i, int j) {
  Run run = whole_run(staging, box, i, j);
  if constexpr (!kLoads) return {run.global, run.shared, run.round_up(0), run.round_down(run.end)};
  const auto& [first, second] = staging.loops;
  if (staging.clip == Clip::within_runs) {
    const Range range = ranges[i * first.row_stride + j * second.row_stride];
    if (range.begin >= range.end) return {run.global, run.shared, 0, 0};
    const int end = run.round_up(range.end * staging.element_bytes);
    run.begin = range.begin * staging.element_bytes;
    if (end < run.end) run.end = end;
  } else if (staging.clip == Clip::whole_runs) {
    const int place = first.dim == kAxis ? i : j;
    if (place < ranges[0].begin || place >= ranges[0].end) return {run.global, run.shared, 0, 0};
  }
  run.begin = run.round_down(run.begin);
  return run;
}

// Calls `copy(global, shared, bytes)` for each run that `thread` hands to the copy engine. Only a read's bytes may not
// be a multiple of 16.
template <bool kLoads, class Copy>
SUMEXP_INLINE void for_each_bulk(const Staging& staging, const Box& box, const Range* ranges, int thread, int threads,
                                 Copy&& copy) {
  // A warp's threads hand theirs over one after another, so the warps take the runs in turn.
  SUMEXP_NO_UNROLL
  for (int index = thread % kWarp * (threads / kWarp) + thread / kWarp;
       index < staging.first_loop.divisor() * box.counts[1]; index += threads) {
    const auto [j, i] = staging.first_loop.divide(index);
    if (i >= box.counts[0]) continue;
    const Run run = packets_of_run<kLoads>(staging, box, ranges, i, j);
    if (run.begin < run.end) copy(run.global + run.begin, run.shared + run.begin, run.end - run.begin);
  }
}

// Calls `copy(global, shared, bytes)` for each packet that falls to `thread`. Only a read's may have under 16 bytes.
template <bool kLoads, class Copy>
SUMEXP_INLINE void for_each_packet(const Staging& staging, const Box& box, const Range* ranges, int thread,
                                   Copy&& copy) {
  const auto [own_run, own_packet] = staging.run_threads.divide(thread);
  const int runs_at_once = staging.runs_at_once;
  const int step = staging.run_threads.divisor() * kPacketBytes;
  if (own_run >= runs_at_once) return;
  SUMEXP_NO_UNROLL
  for (int j = 0; j < box.counts[1]; ++j) {
    if (kLoads && (staging.clip != Clip::none || box.is_at_end)) {
      SUMEXP_NO_UNROLL
      for (int i = own_run; i < box.counts[0]; i += runs_at_once) {
        const Run run = packets_of_run<kLoads>(staging, box, ranges, i, j);
        SUMEXP_NO_UNROLL
        for (int byte = run.begin + own_packet * kPacketBytes; byte < run.end; byte += step) {
          copy(run.global + byte, run.shared + byte, run.end - byte < kPacketBytes ? run.end - byte : kPacketBytes);
        }
      }
      continue;
    }
    // A thread keeps to one packet of each run, so that it only steps from run to run.
    SUMEXP_NO_UNROLL
    for (int byte = own_packet * kPacketBytes;
         byte < box.run_bytes + (staging.aligned ? 0 : kPacketBytes - staging.element_bytes); byte += step) {
      Run run = whole_run(staging, box, own_run, j);
      run.global += byte;
      run.shared += byte;
      const auto for_each_run = [&](auto&& body) {
        const auto take = [&] {
          body();
          run.global += runs_at_once * staging.loops[0].global_stride;
          run.shared += runs_at_once * staging.loops[0].shared_stride;
        };
        int left = box.counts[0] - own_run;
        SUMEXP_NO_UNROLL
        for (; left > 3 * runs_at_once; left -= 4 * runs_at_once) take(), take(), take(), take();
        SUMEXP_NO_UNROLL
        for (; left > 0; left -= runs_at_once) take();
      };
      if (staging.aligned) {
        for_each_run([&] { copy(run.global, run.shared, kPacketBytes); });
        continue;
      }
      for_each_run([&] {
        const int phase = run.shared & (kPacketBytes - 1);
        const int left = box.run_bytes - byte + phase;
        if (kLoads ? left > 0 : left >= kPacketBytes && byte >= phase) {
          copy(reinterpret_cast<std::byte*>(reinterpret_cast<std::intptr_t>(run.global) & -kPacketBytes),
               run.shared - phase, kPacketBytes);
        }
      });
    }
  }
}

struct Element {
  std::byte* global;  // null if there is none
  int shared;
};

// One of the elements that are copied singly. `index` may be past the last.
template <bool kLoads>
SUMEXP_INLINE Element loose_element(const Staging& staging, const Box& box, int index) {
  const auto [run_index, element] = staging.elements_a_run.divide(index);
  const auto [j, i] = staging.first_loop.divide(run_index);
  if (i >= box.counts[0] || j >= box.counts[1]) return {};
  const Run run = whole_run(staging, box, i, j);
  int byte = element * staging.element_bytes;
  if (kLoads || staging.method == CopyMethod::elements) {
    return byte < run.end ? Element{run.global + element * staging.element_stride, run.shared + byte} : Element{};
  }
  const int head_end = run.round_up(0);
  const bool is_head = byte < kPacketBytes;
  if (!is_head) byte += run.round_down(run.end) - kPacketBytes;
  return byte < run.end && is_head == (byte < head_end) ? Element{run.global + byte, run.shared + byte} : Element{};
}

}  // namespace sumexp::plan
