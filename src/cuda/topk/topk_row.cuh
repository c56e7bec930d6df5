#pragma once

#include "cuda/device/places.cuh"
#include "cuda/topk/held_pack.cuh"
#include "cuda/topk/launches.hpp"
#include "plan/topk_rows.hpp"

namespace sumexp::gpu {

template <class T>
struct TopkArguments {
  explicit TopkArguments(const TopkCall& call)
      : constants(ops::constants_for<T>(call.problem)),
        settings(call.problem.settings),
        rows(call.problem, call.selection) {}

  ops::Constants<T> constants;
  RowSettings settings;
  plan::TopkRows rows;
};

template <class Value>
__device__ __forceinline__ Value* global_at(std::int64_t address) {
  return static_cast<Value*>(__cvta_global_to_generic(address));
}

__device__ __forceinline__ std::int64_t address_of(const void* data, std::int64_t offset, int element_bytes) {
  return reinterpret_cast<std::int64_t>(data) + offset * element_bytes;
}

// One row's places in global memory.
template <class Holding, class Index>
struct TopkRow {
  using Held = typename Holding::Held;
  using T = typename Holding::T;

  // Reads what earlier kernels may have written.
  __device__ __forceinline__ static TopkRow at(const TopkArguments<T>& arguments, int row) {
    const plan::TopkRows& rows = arguments.rows;
    const Values values{rows, row};
    const ops::RowExtent extent = ops::read_extent(values, arguments.settings);
    TopkRow result{{values.address(kScores, Holding::kScored ? size_of(rows[kScores].dtype) : sizeof(Held))},
                   static_cast<Index>(extent.length),
                   ops::read_inputs(values, extent, arguments.settings, arguments.constants).scaling};
    if constexpr (Holding::kScored) {
      if (rows.has(kBias)) result.starts[1] = values.address(kBias, size_of(rows[kBias].dtype));
      if (rows.has(kMask)) result.starts[2] = values.address(kMask, size_of(rows[kMask].dtype));
    }
    return result;
  }

  // Reads `count` of N places 2^`step_bits` apart.
  template <int N>
  __device__ __forceinline__ HeldPack<Holding, N> load(const TopkArguments<T>& arguments, Index first, int step_bits,
                                                       int count) const {
    const plan::TopkRows& rows = arguments.rows;
    const auto fetch = [&]<class Stored>(Slot slot, int which, Stored missing, auto&& keep) {
      const std::int64_t stride = rows[slot].axis_stride * std::int64_t{sizeof(Stored)};
      std::int64_t address = starts[which] + static_cast<std::make_unsigned_t<Index>>(first) * stride;
#pragma unroll
      for (int i = 0; i < N; ++i, address += stride << step_bits)
        keep(i, i < count ? *global_at<Stored>(address) : missing);
    };
    Held values[N];
    if constexpr (Holding::kScored) {
      ops::Place<T> places[N];
      const auto fetch_floating = [&](Slot slot, int which, auto&& keep) {
        visit_floating(rows[slot].dtype, [&](auto zero) {
          fetch(slot, which, zero, [&](int i, auto value) { keep(places[i], convert<T>(value)); });
        });
      };
      fetch_floating(kScores, 0, [](auto& place, T x) { place.key = x; });
      if (arguments.settings.softcap != 0) {
#pragma unroll
        for (auto& place : places) ops::cap(place, arguments.constants);
      }
      if (rows.has(kBias)) {
        fetch_floating(kBias, 1, [&](auto& place, T bias) { ops::score_with_bias(place, scaling, bias); });
      } else {
#pragma unroll
        for (auto& place : places) ops::score<ops::LogSoftmax>(place, scaling);
      }
      if (const DType dtype = rows[kMask].dtype; rows.has(kMask)) {
        visit_word(size_of(dtype), [&](auto zero) {
          fetch(kMask, 2, zero, [&](int i, auto word) { ops::hide(places[i], mask_hides(word, dtype)); });
        });
      }
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = i < count ? ordinal_of(places[i]) : HeldPack<Holding, N>::nothing();
    } else {
      fetch(kScores, 0, HeldPack<Holding, N>::nothing(), [&](int i, Held value) { values[i] = value; });
    }
    HeldPack<Holding, N> pack;
    pack.assign(values);
    return pack;
  }

  std::int64_t starts[Holding::kScored ? 3 : 1];  // the addresses of x, the bias and the mask
  Index length;
  ops::Scaling<T> scaling;

 private:
  // As ops::read_extent takes a row.
  struct Values {
    const plan::TopkRows& rows;
    int row;

    [[nodiscard]] __device__ __forceinline__ bool has(Slot slot) const { return rows.has(slot); }
    [[nodiscard]] __device__ __forceinline__ std::int64_t offset(Slot slot) const { return rows.offset_of(row, slot); }
    [[nodiscard]] __device__ __forceinline__ std::int64_t address(Slot slot, int element_bytes) const {
      return address_of(rows[slot].data, offset(slot), element_bytes);
    }
    template <class Value>
    [[nodiscard]] __device__ __forceinline__ Value load(Slot slot) const {
      return load_as<Value>(rows[slot].data, rows[slot].dtype, offset(slot));
    }
  };
};

// Adds a selected place to the state that renormalizes.
template <class T>
__device__ __forceinline__ void add_selected(TopkState<T>& state, ops::Place<T> place, const ops::Scaling<T>& scaling,
                                             const ops::Constants<T>& constants) {
  ops::weigh(place, state, scaling);
  ops::LogSoftmax::fold(state.sums(), place, constants);
}

// Writes the `position`th results of a row, which has its first at `start`.
template <class Holding, class Index, class Key, class T>
__device__ __forceinline__ void write_selected(const TopkArguments<T>& arguments, const TopkRow<Holding, Index>& places,
                                               std::int64_t start, std::make_unsigned_t<Index> position, Key key,
                                               const TopkState<T>& state) {
  const plan::TopkRows& rows = arguments.rows;
  ops::Place<T> place = key.place();
  ops::hide(place, static_cast<Index>(key.index()) >= places.length);
  const std::int64_t offset = start + position * rows[kResult].axis_stride;
  rows.indices[offset] = static_cast<std::int64_t>(key.index());
  store_floating(rows[kResult].data, rows[kResult].dtype, offset,
                 ops::topk_value(place, state, {places.scaling}, arguments.constants, rows.selection.log));
}

}  // namespace sumexp::gpu
