// Top-k for long or few rows. Vectors skip what lies below the k-th best so far, and the rest are sorted as scalars.
#include <vector>

#include "core/layout.hpp"
#include "cpu/threads.hpp"
#include "cpu/vector/entry_points.hpp"
#include "cpu/vector/folder.hpp"
#include "ops/topk.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

template <class T>
struct Candidate {
  ops::Rank<T> rank;
  T key;
  std::int64_t index;

  bool operator<(const Candidate& other) const { return rank != other.rank ? rank > other.rank : index < other.index; }
  [[nodiscard]] ops::Place<T> place() const { return {.key = key, .hidden = rank == 0}; }
};

// The best places of one row, among those offered so far.
template <class T>
class Shortlist {
 public:
  explicit Shortlist(std::int64_t k) : k_(k) {}

  void clear() {
    candidates_.clear();
    bar_ = kNoBar;
  }

  void offer(const Tile<T>& tile, int row, std::int64_t first_index) {
    using V = Vector<T>;
    const T* keys = tile.keys.line(row);
    const T gain = tile.scored ? 1 : tile.inputs.line(0)[row];
    const int visible = tile.visible[row];
    const auto add_place = [&](int i, bool hidden) {
      ops::Place<T> place{.key = hidden ? 0 : keys[i] * gain};
      ops::hide(place, hidden);
      candidates_.push_back({ops::rank_of(place), place.key, first_index + i});
    };
    if (candidates_.empty()) bar_ = first_bar(keys, visible, gain);
    for_each_vector<T>(visible, [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
      const VectorMask<T> passes = !(load(keys + index, span) * V(gain) <= V(bar_));
      if (hn::AllFalse(Tag<T>(), passes.raw)) [[likely]]
        return;
      for (std::uint64_t lanes = lane_bits(passes); lanes != 0; lanes &= lanes - 1) {
        const int i = index + std::countr_zero(lanes);
        if (i < visible) add_place(i, tile.keep && tile.keep.line(row)[i] == 0);
      }
      if (std::ssize(candidates_) >= 2 * k_ + kSlack) prune();
    });
    for (int i = visible; i < tile.places && std::ssize(candidates_) < k_; ++i) add_place(i, true);
  }

  const std::vector<Candidate<T>>& sorted() {
    prune();
    std::sort(candidates_.begin(), candidates_.end());
    return candidates_;
  }

 private:
  static constexpr T kNoBar = std::numeric_limits<T>::quiet_NaN();  // which every key passes
  static constexpr int kSlack = 32;

  // Just below the k-th highest of the maxima of interleaved groups, so that at least k places pass.
  [[nodiscard]] T first_bar(const T* keys, int count, T gain) const {
    constexpr int kMostGroups = 512;
    if (2 * k_ > kMostGroups || count < 16 * k_) return kNoBar;
    const int groups = round_up(2 * static_cast<int>(k_), kLanes<T>);
    const Vector<T> lowest = ops::constant<Vector<T>>(-ops::kInfinity);
    T maxima[kMostGroups];
    for (int group = 0; group < groups; group += kLanes<T>) {
      Vector<T> highest = lowest;
      for (int i = group; i + kLanes<T> <= count; i += groups) {
        const Vector<T> key = load(keys + i) * Vector<T>(gain);
        highest = select(key > highest, key, highest);
      }
      store(highest, maxima + group);
    }
    const auto higher = [](T a, T b) { return a > b; };
    std::nth_element(maxima, maxima + k_ - 1, maxima + groups, higher);
    const T bar = std::nextafter(maxima[k_ - 1], -std::numeric_limits<T>::infinity());
    return bar > -ops::kInfinity ? bar : kNoBar;
  }

  void prune() {
    std::nth_element(candidates_.begin(), candidates_.begin() + k_ - 1, candidates_.end());
    candidates_.resize(k_);
    if (candidates_.back().rank != 0) bar_ = candidates_.back().key;
  }

  std::int64_t k_;
  std::vector<Candidate<T>> candidates_;
  T bar_ = kNoBar;  // that a later key must exceed
};

template <class T>
void write_row(const RowProblem& problem, const Selection& selection, const Folder<T>& folder, int row,
               const std::vector<Candidate<T>>& best) {
  const Tile<T>& tile = folder.tile();
  const auto inputs = gather_fields<ops::RowInputs<T>, T>([&](int i) { return tile.inputs.line(i)[row]; });
  auto state = gather_fields<ops::State<ops::LogSoftmax, T>, T>([&](int i) { return folder.states().line(i)[row]; });
  if (selection.renormalize) {
    // From the smallest up, and wider than T, since k may be large.
    long double sums[ops::SplitTotal::kSums] = {};
    for (auto candidate = best.rbegin(); candidate != best.rend(); ++candidate) {
      ops::Place<T> place = candidate->place();
      ops::weigh(place, state, inputs.scaling);
      T terms[ops::SplitTotal::kSums] = {};
      ops::SplitTotal::fold(terms, place);
      for (int i = 0; i < ops::SplitTotal::kSums; ++i) sums[i] += terms[i];
    }
    for (int i = 0; i < ops::SplitTotal::kSums; ++i) state.sums()[i] = static_cast<T>(sums[i]);
  }
  const RowOperand& values = problem[kResult];
  const RowOperand& indices = problem[kSecondResult];
  for (std::int64_t i = 0; i < selection.k; ++i) {
    store_floating(values.data, values.dtype, folder.offset(kResult, row) + i * values.axis_stride,
                   ops::topk_value(best[i].place(), state, inputs, *tile.constants, selection.log));
    static_cast<std::int64_t*>(indices.data)[folder.offset(kSecondResult, row) + i * indices.axis_stride] =
        best[i].index;
  }
}

template <class T>
void select_blocks(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  parallel_for(tiling.blocks, tiling.tile_bytes * tiling.pieces, [&](std::int64_t begin, std::int64_t end) {
    Folder<T> folder(problem, tiling);
    const Tile<T>& tile = folder.tile();
    std::vector<Shortlist<T>> lists(tiling.rows, Shortlist<T>(selection.k));
    for (std::int64_t block = begin; block < end; ++block) {
      folder.move_to(block);
      folder.merge_parts(tiling.pieces, [&](std::int64_t piece, Plane<T> states) {
        folder.load_piece(piece);
        folder.kernels.fold(tile, states);
        for (int row = 0; row < tile.rows; ++row) lists[row].offer(tile, row, piece * tiling.places);
      });
      for (int row = 0; row < tile.rows; ++row) {
        write_row(problem, selection, folder, row, lists[row].sorted());
        lists[row].clear();
      }
    }
  });
}

}  // namespace

void select_along(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  (problem.accumulator == DType::float32 ? select_blocks<float> : select_blocks<double>)(problem, tiling, selection);
}

}  // namespace sumexp::host::SUMEXP_TARGET
