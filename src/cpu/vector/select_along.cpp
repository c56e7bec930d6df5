// Top-k for long or few rows. Vectors skip what lies below the k-th best so far, and the rest are sorted as scalars.
#include <vector>

#include "core/layout.hpp"
#include "cpu/threads.hpp"
#include "cpu/vector/entry_points.hpp"
#include "cpu/vector/parts.hpp"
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
    const T gain = tile.gains[row];
    const int visible = tile.visible[row];
    const auto add_place = [&](int i, bool hidden) {
      ops::Place<T> place{.key = hidden ? 0 : keys[i] * gain};
      ops::hide(place, hidden);
      candidates_.push_back({ops::rank_of(place), place.key, first_index + i});
    };
    if (candidates_.empty()) bar_ = first_bar(keys, visible, gain);
    const auto fails = [&](int index, auto span)
                           SUMEXP_INLINE_LAMBDA { return load(keys + index, span) * V(gain) <= V(bar_); };
    constexpr int kStride = 4 * kLanes<T>;
    for (int first = 0; first < visible; first += kStride) {
      const auto fails_at = [&](int i) SUMEXP_INLINE_LAMBDA { return fails(first + i * kLanes<T>, Whole{}); };
      if (first + kStride <= visible &&
          hn::AllTrue(Tag<T>(), (fails_at(0) && fails_at(1) && fails_at(2) && fails_at(3)).raw)) [[likely]]
        continue;
      std::uint64_t passing = 0;
      for_each_vector<T>(std::min(kStride, visible - first), [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
        passing |= lane_bits(!fails(first + index, span)) << index;
      });
      for (; passing != 0; passing &= passing - 1) {
        const int i = first + std::countr_zero(passing);
        if (i < visible) add_place(i, tile.keep && tile.keep.line(row)[i] == 0);
      }
      if (std::ssize(candidates_) >= 2 * k_ + kSlack) prune();
    }
    for (int i = visible; i < tile.places && std::ssize(candidates_) < k_; ++i) add_place(i, true);
  }

  // For a list of another part of the row.
  void join(const Shortlist& other) {
    candidates_.insert(candidates_.end(), other.candidates_.begin(), other.candidates_.end());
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

// Folds some pieces of the folder's block, and offers them to a list for each row.
template <class T>
void scan(Folder<T>& folder, std::int64_t begin, std::int64_t end, const Tiling& tiling, Shortlist<T>* lists) {
  const Tile<T>& tile = folder.tile();
  folder.merge_parts(end - begin, [&](std::int64_t index, Plane<T> states) {
    folder.load_piece(begin + index);
    folder.kernels.fold(tile, states);
    for (int row = 0; row < tile.rows; ++row) lists[row].offer(tile, row, (begin + index) * tiling.places);
  });
}

template <class T>
void select_in_whole_rows(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  parallel_for(tiling.blocks, tiling.tile_bytes * tiling.pieces, [&](std::int64_t begin, std::int64_t end) {
    Folder<T> folder(problem, tiling);
    std::vector<Shortlist<T>> lists(tiling.rows, Shortlist<T>(selection.k));
    for (std::int64_t block = begin; block < end; ++block) {
      folder.move_to(block);
      scan(folder, 0, tiling.pieces, tiling, lists.data());
      for (int row = 0; row < folder.tile().rows; ++row) {
        write_row(problem, selection, folder, row, lists[row].sorted());
        lists[row].clear();
      }
    }
  });
}

// Threads scan parts of some blocks, and the caller joins their lists.
template <class T>
void select_in_parts(const RowProblem& problem, const Tiling& tiling, const Selection& selection,
                     const Sharing& sharing, std::int64_t first_block) {
  const std::int64_t blocks = std::min(sharing.blocks, tiling.blocks - first_block);
  const Parts<T> parts(problem, tiling, sharing.pieces, first_block, blocks);
  std::vector<Shortlist<T>> lists(blocks * parts.count() * tiling.rows, Shortlist<T>(selection.k));
  const auto lists_of = [&](std::int64_t block, std::int64_t part) {
    return &lists[((block - first_block) * parts.count() + part) * tiling.rows];
  };
  parts.for_each([&] { return Folder<T>(problem, tiling); },
                 [&](Folder<T>& folder, const Part& part) {
                   scan(folder, part.begin, part.end, tiling, lists_of(part.block, part.index));
                   parts.save(folder.states(), part.block, part.index);
                 });
  Folder<T> folder(problem, tiling);
  for (std::int64_t block = first_block; block < first_block + blocks; ++block) {
    folder.move_to(block);
    parts.merge(folder, block);
    for (int row = 0; row < folder.tile().rows; ++row) {
      Shortlist<T>& list = lists_of(block, 0)[row];
      for (std::int64_t part = 1; part < parts.count(); ++part) list.join(lists_of(block, part)[row]);
      write_row(problem, selection, folder, row, list.sorted());
    }
  }
}

template <class T>
void select_blocks(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  // Each part has to raise its own bar, so parts are few.
  const Sharing sharing = share_rows(tiling, 1);
  if (sharing.pieces == tiling.pieces) return select_in_whole_rows<T>(problem, tiling, selection);
  for (std::int64_t block = 0; block < tiling.blocks; block += sharing.blocks) {
    select_in_parts<T>(problem, tiling, selection, sharing, block);
  }
}

}  // namespace

void select_along(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  (problem.accumulator == DType::float32 ? select_blocks<float> : select_blocks<double>)(problem, tiling, selection);
}

}  // namespace sumexp::host::SUMEXP_TARGET
