#pragma once

#include "rows/cuda/device/places.cuh"
#include "runtime/cuda/async_copy.cuh"
#include "select/cuda/held_pack.cuh"
#include "select/cuda/launches.hpp"
#include "select/plan/topk_rows.hpp"

namespace sumexp::gpu {

template <class T>
struct TopkArguments : SettingsArguments<T> {
  explicit TopkArguments(const TopkCall& call)
      : SettingsArguments<T>(call.problem), rows(call.problem, call.selection) {}

  plan::TopkRows rows;
};

// How many of N places 2^`step_bits` apart come before `end`.
template <int N>
__device__ __forceinline__ int count_before(std::int64_t end, std::int64_t first, int step_bits) {
  return first < end ? static_cast<int>(min(((end - first - 1) >> step_bits) + 1, std::int64_t{N})) : 0;
}

template <class Value>
__device__ __forceinline__ Value* global_at(std::int64_t address) {
  return static_cast<Value*>(__cvta_global_to_generic(address));
}

__device__ __forceinline__ void prefetch_from(const plan::Prefetch& prefetch, std::int64_t start) {
  if (start + prefetch.bytes > prefetch.end) return;
  prefetch_in_bulk(global_at<std::byte>(start & -std::int64_t{sizeof(uint4)}), prefetch.bytes);
}

__device__ __forceinline__ void prefetch_share(const plan::Prefetch& prefetch, int block) {
  if (threadIdx.x == 0) prefetch_from(prefetch, prefetch.begin + std::int64_t{block} * prefetch.bytes);
}

// Forces a wide multiply, which fuses with the addition to an address. The compiler's running sum takes two
// instructions.
__device__ __forceinline__ std::int64_t times(int a, int b) {
  std::int64_t product = std::int64_t{a} * b;
#ifdef __CUDA_ARCH__
  if (b > 0) asm("mul.wide.s32 %0, %1, %2;" : "=l"(product) : "r"(a), "r"(b));
#endif
  return product;
}

// One row's places in global memory.
template <class Holding, class Index>
struct TopkRow {
  using Held = typename Holding::Held;
  using T = typename Holding::T;
  // A short row's bounds share a word of its header.
  using Bound = std::conditional_t<sizeof(Index) == sizeof(int), std::int16_t, Index>;

  // Reads what earlier kernels may have written.
  __device__ __forceinline__ static TopkRow at(const TopkArguments<T>& arguments, int row) {
    const plan::TopkRows& rows = arguments.rows;
    TopkRow result{
        {rows.address_of(row, kScores)}, 0, static_cast<Bound>(arguments.settings.length), arguments.constants.scaling};
    // One test spares most calls all of this.
    if ((rows.slots & (1U << kTemperature | 1U << kLengths | 1U << kQuery)) != 0) [[unlikely]] {
      const Values values{rows, row};
      const ops::RowExtent extent = ops::read_extent(values, arguments.settings);
      const std::int64_t shift = rows.rotates ? extent.begin : 0;
      result.starts[0] += shift * rows[kScores].axis_stride << rows[kScores].size_bits;
      result.begin = static_cast<Bound>(extent.begin);
      result.end = static_cast<Bound>(extent.end - shift);
      result.scaling = ops::read_inputs(values, extent, arguments.settings, arguments.constants).scaling;
    }
    if constexpr (Holding::kScored) {
      if (rows.has(kBias)) result.starts[1] = rows.address_of(row, kBias);
      if (rows.has(kMask)) result.starts[2] = rows.address_of(row, kMask);
    }
    return result;
  }

  // Reads the first `count` of N places 2^`step_bits` apart, less any before `begin`. With kDense, x has an axis stride
  // of 1.
  template <int N, bool kDense = false>
  __device__ __forceinline__ HeldPack<Holding, N> load(const TopkArguments<T>& arguments, Index first, int step_bits,
                                                       int count) const {
    const plan::TopkRows& rows = arguments.rows;
    unsigned wanted = Holding::kScored ? bits_of({0, max(min(count, N), 0)}) : 0;
    if (Holding::kScored && !rows.rotates && first < begin) wanted &= ~0U << count_before<N>(begin, first, step_bits);
    const auto is_read = [&](int i) { return Holding::kScored ? (wanted & 1U << i) != 0 : i < count; };
    const auto fetch = [&]<class Stored>(Stored missing, Slot slot, auto&& keep) {
      const int which = !Holding::kScored || slot == kScores ? 0 : slot == kBias ? 1 : 2;
      const std::int64_t stride = (kDense ? 1 : rows[slot].axis_stride) * std::int64_t{sizeof(Stored)};
      std::int64_t address = starts[which] + static_cast<std::make_unsigned_t<Index>>(first) * stride;
      const std::int64_t step = stride << step_bits;
      constexpr bool kMultiplies = !Holding::kScored && !kDense;  // the planner keeps such a step within 31 bits
#pragma unroll
      for (int i = 0; i < N; ++i, address += kMultiplies ? 0 : step) {
        keep(i,
             is_read(i) ? *global_at<Stored>(address + (kMultiplies ? times(static_cast<int>(step), i) : 0)) : missing);
      }
    };
    Held values[N];
    if constexpr (Holding::kScored) {
      ops::Place<T> places[N];
      load_places<Variant<ops::LogSoftmax, T, plan::kAnything>>(places, rows, arguments, scaling, fetch);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        places[i].hidden |= !is_read(i);
        values[i] = ordinal_of(places[i]);
      }
    } else {
      fetch(HeldPack<Holding, N>::nothing(), kScores, [&](int i, Held value) { values[i] = value; });
    }
    HeldPack<Holding, N> pack;
    pack.assign(values);
    return pack;
  }

  // The index in the whole row of a place as the kernels number it.
  [[nodiscard]] __device__ __forceinline__ Index index_of(const plan::TopkRows& rows, Index place) const {
    if (!rows.rotates) [[likely]]
      return place;
    return place < end ? place + begin : place - end < begin ? place - end : place;
  }

  // The result for a selected place. The sink is read only here, since a register held for it would cost occupancy.
  template <class Key>
  __device__ __forceinline__ T value_of(const TopkArguments<T>& arguments, const Key& key, const TopkState<T>& state,
                                        int row) const {
    ops::Place<T> place = key.place();
    ops::hide(place, static_cast<Index>(key.index()) >= end);
    const plan::TopkRows& rows = arguments.rows;
    const auto with = [&](T sink) {
      return ops::topk_value(place, state, {scaling, sink}, arguments.constants, rows.selection);
    };
    if (!rows.has_sink) [[likely]]
      return with(static_cast<T>(-ops::kInfinity));
    return with(rows.has(kSink) ? Values{rows, min(row, rows.count - 1)}.template load<T>(kSink)
                                : arguments.constants.sink);
  }

  std::int64_t starts[Holding::kScored ? 3 : 1];  // the addresses of x, the bias and the mask
  Bound begin;
  Bound end;  // as the kernels number places
  ops::Scaling<T> scaling;

 private:
  // As ops::read_extent takes a row.
  struct Values {
    const plan::TopkRows& rows;
    int row;

    [[nodiscard]] __device__ __forceinline__ bool has(Slot slot) const { return rows.has(slot); }
    [[nodiscard]] __device__ __forceinline__ std::int64_t offset(Slot slot) const { return rows.offset_of(row, slot); }
    template <class Value>
    [[nodiscard]] __device__ __forceinline__ Value load(Slot slot) const {
      return load_as<Value>(rows[slot].data, rows[slot].dtype, offset(slot));
    }
  };
};

}  // namespace sumexp::gpu
