#include <vector>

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

template <class T>
void select_rows(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  using State = ops::State<ops::LogSoftmax, T>;
  parallel_for(tiling.blocks, tiling.tile_bytes * tiling.pieces, [&](std::int64_t begin, std::int64_t end) {
    Folder<T> folder(problem, tiling);
    const Tile<T>& tile = folder.tile();
    std::vector<std::vector<Candidate<T>>> best(tiling.rows);
    for (std::int64_t block = begin; block < end; ++block) {
      folder.move_to(block);
      folder.merge_parts(tiling.pieces, [&](std::int64_t piece, Plane<T> states) {
        folder.load_piece(piece);
        folder.kernels.fold(tile, states);
        for (int row = 0; row < tile.rows; ++row) {
          for (int i = 0; i < tile.places; ++i) {
            ops::Place<T> place;
            const bool hidden = i >= tile.visible[row] || (tile.keep && tile.keep.line(row)[i] == 0);
            if (!hidden) place.key = tile.keys.line(row)[i] * (tile.scored ? 1 : tile.inputs.line(0)[row]);
            ops::hide(place, hidden);
            best[row].push_back({ops::rank_of(place), place.key, piece * tiling.places + i});
          }
          if (std::ssize(best[row]) < 2 * selection.k && piece + 1 < tiling.pieces) continue;
          std::partial_sort(best[row].begin(), best[row].begin() + selection.k, best[row].end());
          best[row].resize(selection.k);
        }
      });
      for (int row = 0; row < tile.rows; ++row) {
        const auto inputs = gather_fields<ops::RowInputs<T>, T>([&](int i) { return tile.inputs.line(i)[row]; });
        auto state = gather_fields<State, T>([&](int i) { return folder.states().line(i)[row]; });
        if (selection.renormalize) {
          double sums[2] = {};
          for (const Candidate<T>& candidate : best[row]) {
            ops::Place<T> place = candidate.place();
            ops::weigh(place, state, inputs.scaling);
            sums[place.gap[0] == 0 ? 0 : 1] += place.weight[0];
          }
          for (int i = 0; i < 2; ++i) state.sums()[i] = static_cast<T>(sums[i]);
        }
        for (std::int64_t i = 0; i < selection.k; ++i) {
          const RowOperand& values = problem[kResult];
          const RowOperand& indices = problem[kSecondResult];
          store_floating(values.data, values.dtype, folder.offset(kResult, row) + i * values.axis_stride,
                         ops::topk_value(best[row][i].place(), state, inputs, *tile.constants, selection.log));
          static_cast<std::int64_t*>(indices.data)[folder.offset(kSecondResult, row) + i * indices.axis_stride] =
              best[row][i].index;
        }
        best[row].clear();
      }
    }
  });
}

}  // namespace

void select_in_tiles(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  (problem.accumulator == DType::float32 ? select_rows<float> : select_rows<double>)(problem, tiling, selection);
}

}  // namespace sumexp::host::SUMEXP_TARGET
