// Top-k for many rows and a small k. Each lane inserts its row's places into a sorted list, without branches.
#include <utility>

#include "rows/cpu/vector/entry_points.hpp"
#include "rows/cpu/vector/reducer.hpp"
#include "rows/cpu/vector/strip.hpp"
#include "runtime/cpu/threads.hpp"
#include "select/rank.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// Two planes with a line for each of the k entries. Both hold integers as wide as T.
template <class T>
class SortedLists {
  using V = Vector<T>;
  using Integer = hwy::MakeSigned<T>;
  using Integers = hn::Vec<Tag<Integer>>;
  using Rows = Strip<ops::LogSoftmax, T, false>;

 public:
  SortedLists(Plane<T> ranks, int k) : ranks_(ranks), indices_{ranks.line(k), ranks.pitch}, k_(k) {}

  void clear(int rows) const {
    for (int entry = 0; entry < k_; ++entry) {
      for (int row = 0; row < rows; row += kLanes<T>) put(filled(kEmpty), ranks_.line(entry) + row);
    }
  }

  void insert(const Tile<T> tile, std::int64_t first_index) const {
    for (int row = 0; row < tile.rows; row += kLanes<T>) {
      const Rows strip(tile, row);
      int index = 0;
      for (; index + kBatch <= tile.places; index += kBatch) insert_batch<kBatch>(strip, row, index, first_index);
      for (; index < tile.places; ++index) insert_batch<1>(strip, row, index, first_index);
    }
  }

  // Turns the ranks into the values, and returns their plane.
  Plane<T> finish(const Tile<T> tile, Plane<T> states, const Selection selection) const {
    const ops::Constants<V> constants = in_all_lanes(*tile.constants);
    for (int row = 0; row < tile.rows; row += kLanes<T>) {
      const auto inputs = load_fields<ops::RowInputs<V>, false>(tile.inputs, row);
      auto state = load_fields<typename Rows::State, false>(states, row);
      if (selection.renormalize) {
        for (int i = 0; i < ops::LogSoftmax::kSums; ++i) state.sums()[i] = V(T{0});
        for (int entry = k_ - 1; entry >= 0; --entry) {
          ops::Place<V> place = place_at(entry, row);
          ops::weigh(place, state, inputs.scaling);
          ops::LogSoftmax::fold(state.sums(), place, constants);
        }
      }
      for (int entry = 0; entry < k_; ++entry) {
        store(ops::topk_value(place_at(entry, row), state, inputs, constants, selection), ranks_.line(entry) + row);
      }
    }
    return ranks_;
  }

  [[nodiscard]] std::int64_t index_at(int entry, int row) const {
    return std::bit_cast<Integer>(indices_.line(entry)[row]);
  }

 private:
  static constexpr int kBatch = SUMEXP_HAS_AVX512 ? 4 : 2;  // places that pass down a list together
  static constexpr Integer kEmpty = std::numeric_limits<Integer>::min();
  static constexpr Integer kHidden = kEmpty + 1;

  SUMEXP_INLINE static Integers filled(Integer value) { return hn::Set(Tag<Integer>(), value); }
  SUMEXP_INLINE static Integers bits_of(V value) { return hn::BitCast(Tag<Integer>(), value.raw); }
  SUMEXP_INLINE static void put(Integers value, T* destination) { store<T>(hn::BitCast(Tag<T>(), value), destination); }

  // Makes the bits of a number order as the number does, or undoes that.
  SUMEXP_INLINE static Integers flipped(Integers bits) {
    return hn::Xor(bits, hn::AndNot(filled(kEmpty), hn::BroadcastSignBit(bits)));
  }

  // The order of ops::Rank, in signed lanes.
  SUMEXP_INLINE static Integers rank_of(const ops::Place<V>& place) {
    const auto is_number = hn::RebindMask(Tag<Integer>(), hn::Eq(place.key.raw, place.key.raw));
    const Integers rank = hn::IfThenElse(is_number, flipped(bits_of(place.key + V(T{0}))), filled(~kEmpty));
    return hn::IfThenElse(hn::RebindMask(Tag<Integer>(), place.hidden.raw), filled(kHidden), rank);
  }

  [[nodiscard]] SUMEXP_INLINE ops::Place<V> place_at(int entry, int row) const {
    const Integers rank = bits_of(load(ranks_.line(entry) + row));
    ops::Place<V> place;
    place.key = hn::BitCast(Tag<T>(), flipped(rank));
    ops::hide(place, VectorMask<T>{hn::RebindMask(Tag<T>(), hn::Eq(rank, filled(kHidden)))});
    return place;
  }

  // From the first entry that a new place beats, each entry moves down one.
  template <int kCount>
  SUMEXP_INLINE void insert_batch(const Rows& strip, int row, int index, std::int64_t first_index) const {
    const SortedLists lists = *this;
    Integers fresh[kCount];
    Integers moving_rank[kCount];
    Integers moving_index[kCount];
    Integers best = filled(kEmpty);
#pragma GCC unroll 4
    for (int i = 0; i < kCount; ++i) {
      moving_rank[i] = fresh[i] = rank_of(strip.read(index + i, strip.lanes()));
      moving_index[i] = filled(static_cast<Integer>(first_index + index + i));
      best = hn::Max(best, fresh[i]);
    }
    if (hn::AllFalse(Tag<Integer>(), hn::Gt(best, bits_of(load(lists.ranks_.line(lists.k_ - 1) + row))))) return;
    for (int entry = 0; entry < lists.k_; ++entry) {
      Integers rank = bits_of(load(lists.ranks_.line(entry) + row));
      Integers place = bits_of(load(lists.indices_.line(entry) + row));
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) {
        const auto beats = hn::Gt(fresh[i], rank);
        rank = hn::IfThenElse(beats, std::exchange(moving_rank[i], hn::IfThenElse(beats, rank, moving_rank[i])), rank);
        place =
            hn::IfThenElse(beats, std::exchange(moving_index[i], hn::IfThenElse(beats, place, moving_index[i])), place);
      }
      put(rank, lists.ranks_.line(entry) + row);
      put(place, lists.indices_.line(entry) + row);
    }
  }

  Plane<T> ranks_;
  Plane<T> indices_;
  int k_;
};

template <class T>
void select_blocks(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  const auto k = static_cast<int>(selection.k);
  parallel_for(tiling.blocks, 2 * tiling.tile_bytes * tiling.pieces, [&](std::int64_t begin, std::int64_t end) {
    Reducer<T> reducer(problem, tiling, 2 * k);
    const Tile<T>& tile = reducer.tile();
    const SortedLists<T> lists(reducer.own_fields(), k);
    const std::int64_t index_stride = problem[kSecondResult].axis_stride;
    for (std::int64_t block = begin; block < end; ++block) {
      reducer.move_to(block);
      lists.clear(tile.rows);
      reducer.merge_parts(tiling.pieces, [&](std::int64_t piece, Plane<T> states) {
        reducer.load_piece(piece);
        reducer.kernels.fold(tile, states);
        lists.insert(tile, piece * tiling.places);
      });
      reducer.store_fields(kResult, k, lists.finish(tile, reducer.states(), selection));
      for (int row = 0; row < tile.rows; ++row) {
        auto* indices = static_cast<std::int64_t*>(problem[kSecondResult].data) + reducer.offset(kSecondResult, row);
        for (int entry = 0; entry < k; ++entry) indices[entry * index_stride] = lists.index_at(entry, row);
      }
    }
  });
}

}  // namespace

void select_across(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  (problem.accumulator == DType::float32 ? select_blocks<float> : select_blocks<double>)(problem, tiling, selection);
}

}  // namespace sumexp::host::SUMEXP_TARGET
