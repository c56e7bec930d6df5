#pragma once

#include "head/sm90/tile_rows.cuh"

// A loss with targets on the tiles of a fused matmul.
namespace sumexp::gpu {

// Exponentials are stored as if the reference peak were this many powers of two higher, since the true peak is.
inline constexpr float kReferenceShift = 32;

struct OneHead {
  static constexpr int kHeads = 1;
  static constexpr int kStages = 5;
  static constexpr int kSparePackets = 0;
};

// Leaves a state for each part of a row, and with `kStores` its Exponentials too.
template <class Op, bool kStores>
struct FoldEpilogue : OneHead {
  using State = ops::State<Op, float>;
  struct Record {
    TokenScoring scoring;
    float reference;
    State state;
  };

  FusedRows rows;
  State* states;
  TileOutput<BFloat16> exponentials = {};
  TokenStates<float> references = {};

  __device__ __forceinline__ static bool skips(int /*band*/) { return false; }

  [[nodiscard]] __device__ __forceinline__ Record begin(int token) const {
    const FusedRows::Token read = rows.read(token);
    const float reference = kStores && read.is_counted ? references.of<Op>(token).peaks()[0] : INFINITY;
    return {{read.inputs.scaling, read.target}, reference, State::empty()};
  }

  __device__ __forceinline__ void take(const LogitTile& tile, Record* records, int /*head*/) const {
    const auto fold_rows = [&](bool has_slope) SUMEXP_INLINE_LAMBDA {
      State own;
#pragma unroll
      for (int row = 0; row < kQuad; ++row) {
        const State state = fold(tile, row, records[row].scoring, records[row].reference, has_slope);
        if (row == 0 || row == LogitTile::own_row()) own = state;
      }
      Record& record = records[LogitTile::own_row()];
      ops::merge(record.state, own, record.scoring.scaling);
    };
    if constexpr (kStores) {
      rows.with_cap(tile, fold_rows);
    } else {
      rows.with_cap(tile, [](bool) {});
      fold_rows(false);
    }
  }

  __device__ __forceinline__ void end(const Record& record, int token, int part) const {
    if (token < rows.count) states[part * rows.count + token] = record.state;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ State fold(const LogitTile& tile, int row, TokenScoring scoring,
                                                      float reference, bool has_slope) const {
    State state = State::empty();
    state.peaks()[0] = peak_of(highest_in(tile, row), scoring.scaling);

    if (Op::kPicks && __any_sync(~0U, static_cast<unsigned>(scoring.target - tile.first_class) < plan::kTileClasses)) {
#pragma unroll
      for (int place = 0; place < LogitTile::kPlaces; ++place) {
        const ops::Place<float> found = rows.place_of(tile, row, place, scoring, state, false);
        if (found.is_target) ops::pick(state, found.key);
      }
    }

    const auto add = [&](int place) SUMEXP_INLINE_LAMBDA {
      const ops::Place<float> found = rows.place_of(tile, row, place, scoring, state, has_slope);
      Op::fold(state.sums(), found, rows.constants);
      return found.weight[0] * found.cap_slope;
    };
    if constexpr (kStores) {
      const float lead = ops::exp2(fmaf(state.peaks()[0] - reference, scoring.scaling.scale_log2, -kReferenceShift));
      exponentials.write(tile, row, [&](int place) SUMEXP_INLINE_LAMBDA { return add(place) * lead; });
    } else {
#pragma unroll
      for (int place = 0; place < LogitTile::kPlaces; ++place) add(place);
    }
    add_across_quad(state);
    return state;
  }
};

// Writes the gradient in the logits.
template <class Op, class Half>
struct EmitEpilogue : OneHead {
  struct Record {
    TokenScoring scoring;
    float peak;
    typename Op::template Row<float> finished;
  };

  FusedRows rows;
  TokenStates<float> states;
  TileOutput<Half> gradient;
  const bool* wanted_bands;  // null for all

  [[nodiscard]] __device__ __forceinline__ bool skips(int band) const {
    return wanted_bands != nullptr && !wanted_bands[band];
  }

  [[nodiscard]] __device__ __forceinline__ Record begin(int token) const {
    const FusedRows::Token read = rows.read(token);
    const auto state = read.is_counted ? states.of<Op>(token) : ops::State<Op, float>::empty();
    return {{read.inputs.scaling, read.target}, state.peaks()[0], Op::finish(state, read.inputs, rows.constants)};
  }

  __device__ __forceinline__ void take(const LogitTile& tile, const Record* records, int /*head*/) const {
    rows.with_cap(tile, [&](bool has_slope) SUMEXP_INLINE_LAMBDA {
#pragma unroll
      for (int row = 0; row < kQuad; ++row) {
        const Record record = records[row];
        const ops::State<Op, float> state{record.peak};
        gradient.write(tile, row, [&](int place) SUMEXP_INLINE_LAMBDA {
          return Op::emit(record.finished, rows.place_of(tile, row, place, record.scoring, state, has_slope),
                          rows.constants);
        });
      }
    });
  }

  __device__ __forceinline__ static void end(const Record& /*record*/, int /*token*/, int /*part*/) {}
};

}  // namespace sumexp::gpu
