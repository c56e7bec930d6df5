#pragma once

#include <cfloat>

#include "head/sm90/matmul_kernel.cuh"
#include "head/token_rows.hpp"

// What the epilogues of a fused matmul share: reading the rows of a tile, joining them across threads, and writing
// them.
namespace sumexp::gpu {

template <class Join>
__device__ __forceinline__ float across_quad(float value, Join join) {
  value = join(value, __shfl_xor_sync(~0U, value, 1));
  return join(value, __shfl_xor_sync(~0U, value, 2));
}

__device__ __forceinline__ float highest_in(const LogitTile& tile, int row) {
  float highest[2] = {tile.at(row, 0), tile.at(row, 1)};
#pragma unroll
  for (int place = 2; place < LogitTile::kPlaces; ++place)
    highest[place % 2] = fmaxf(highest[place % 2], tile.at(row, place));
  return across_quad(fmaxf(highest[0], highest[1]), [](float a, float b) { return fmaxf(a, b); });
}

// That of a row whose highest capped logit this is.
__device__ __forceinline__ float peak_of(float highest, const ops::Scaling<float>& scaling) {
  return ops::finite_peak(fmaxf(highest * scaling.gain, -FLT_MAX));
}

// For states under the same peaks.
template <class Op>
__device__ __forceinline__ void add_across_quad(ops::State<Op, float>& state) {
#pragma unroll
  for (int i = 0; i < Op::kSums; ++i) state.sums()[i] = across_quad(state.sums()[i], std::plus<>());
}

// What all places of a row need.
struct TokenScoring {
  ops::Scaling<float> scaling;
  int target;  // -1 if it is not among these classes
};

// The tokens of a fused matmul.
struct FusedRows : TokenRows {
  FusedRows(const RowProblem& problem, std::int64_t classes)
      : TokenRows(problem),
        constants(ops::constants_for<float>(problem)),
        classes(static_cast<int>(classes)),
        is_capped(settings.transforms_x()) {}

  struct Token {
    ops::RowInputs<float> inputs;
    int target;
    bool is_counted;  // else it is ignored, or lies after the last one, and its upstream gradient is 0
  };

  [[nodiscard]] __device__ __forceinline__ Token read(int token) const {
    if (token < count) {
      const TokenRow row{*this, token};
      const ops::RowExtent extent = ops::read_extent(row, settings);
      const int target = extent.target >= 0 && extent.target < classes ? static_cast<int>(extent.target) : -1;
      if (!extent.ignored) return {ops::read_inputs(row, extent, settings, constants), target, true};
    }
    return {{constants.scaling, constants.sink, 1, 0, 0}, -1, false};
  }

  // Caps the tile if the call does, and then calls `visitor(is_capped)` with a constant.
  template <class Visitor>
  __device__ __forceinline__ void with_cap(const LogitTile& tile, Visitor&& visitor) const {
    if (!is_capped) return visitor(std::false_type{});
#pragma unroll
    for (int i = 0; i < kQuad * LogitTile::kPlaces; ++i) ops::cap(tile.accumulators[i], constants);
    visitor(std::true_type{});
  }

  // The registers cannot hold a tile's slopes beside its values, so they are found again.
  [[nodiscard]] __device__ __forceinline__ float slope_at(float capped, int side = 0) const {
    const float squashed = capped * constants.caps[side].inverse;
    return fminf(fabsf(fmaf(-squashed, squashed, 1)), 1);
  }

  // A place of a capped tile, weighed under the state's peak.
  template <class Op>
  [[nodiscard]] __device__ __forceinline__ ops::Place<float> place_of(const LogitTile& tile, int row, int place,
                                                                      const TokenScoring& scoring,
                                                                      const ops::State<Op, float>& state,
                                                                      bool has_slope) const {
    ops::Place<float> found{tile.at(row, place)};
    if (has_slope) found.cap_slope = slope_at(found.key);
    found.is_target = LogitTile::class_offset(place) == scoring.target - tile.own_first_class();
    found.hidden = LogitTile::class_offset(place) >= classes - tile.own_first_class();
    ops::apply_gain(found, scoring.scaling);
    ops::weigh(found, state, scoring.scaling);
    return found;
  }

  ops::Constants<float> constants;
  int classes;
  bool is_capped;
};

// A thread's places of a box, as halves.
template <class Half>
struct Box {
  // Two from an even `place` on.
  __device__ __forceinline__ void set(int place, float first, float second) {
    cutlass::Array<float, 2> values;
    values[0] = first;
    values[1] = second;
    const auto halves = cutlass::NumericArrayConverter<Element<Half>, float, 2>::convert(values);
    pairs[place / 2] = reinterpret_cast<const unsigned&>(halves);
  }

  unsigned pairs[LogitTile::kBoxPlaces / 2];
};

// A matrix of (tokens, classes) that a fused matmul writes.
template <class Half>
struct TileOutput {
  TileOutput() = default;
  explicit TileOutput(const View& matrix)
      : data(static_cast<Half*>(matrix.data())),
        pitch(matrix.strides()[0]),
        tokens(static_cast<int>(matrix.shape()[0])),
        classes(static_cast<int>(matrix.shape()[1])) {}

  // Writes a box of one of the thread's rows, as far as the packet of the last class.
  __device__ __forceinline__ void write_box(const LogitTile& tile, int row, int index, const Box<Half>& box) const {
    const int lane = LogitTile::lane();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      cute::SM90_U32x4_STSM_N::copy(box.pairs[i], box.pairs[i + 1], box.pairs[i + 2], box.pairs[i + 3],
                                    reinterpret_cast<cute::uint128_t&>(tile.staging.at(lane % 8, i + lane / 8)));
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const int token = tile.first_token + LogitTile::token_offset(row) + i + lane / 8;
      const int first = tile.first_class + index * 64 + lane % 8 * 8;
      const uint4 packet = tile.staging.at(i + lane / 8, lane % 8);
      // Marked as streaming, they leave the operands in the cache.
      if (token < tokens && first < classes) __stcs(reinterpret_cast<uint4*>(data + token * pitch + first), packet);
    }
  }

  // The same for `value(place)` of all its places.
  template <class Value>
  __device__ __forceinline__ void write(const LogitTile& tile, int row, Value&& value) const {
#pragma unroll
    for (int index = 0; index < LogitTile::kBoxes; ++index) {
      Box<Half> box;
#pragma unroll
      for (int i = 0; i < LogitTile::kBoxPlaces; i += 2) {
        const float first = value(index * LogitTile::kBoxPlaces + i);
        box.set(i, first, value(index * LogitTile::kBoxPlaces + i + 1));
      }
      write_box(tile, row, index, box);
    }
  }

  Half* data = nullptr;
  std::int64_t pitch = 0;
  int tokens = 0;
  int classes = 0;
};

}  // namespace sumexp::gpu
