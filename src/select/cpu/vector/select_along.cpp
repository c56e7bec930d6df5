// Top-k for long or few rows. Each row, or each part of one, keeps a shortlist.
#include <vector>

#include "rows/cpu/vector/entry_points.hpp"
#include "rows/cpu/vector/parts.hpp"
#include "runtime/cpu/threads.hpp"
#include "select/cpu/vector/shortlist.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

template <class T>
void write_row(const RowProblem& problem, const Selection& selection, const Reducer<T>& reducer, int row,
               const std::vector<Candidate<T>>& best) {
  const Tile<T>& tile = reducer.tile();
  const auto inputs = gather_fields<ops::RowInputs<T>, T>([&](int i) { return tile.inputs.line(i)[row]; });
  auto state = gather_fields<ops::State<ops::LogSoftmax, T>, T>([&](int i) { return reducer.states().line(i)[row]; });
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
    store_floating(values.data, values.dtype, reducer.offset(kResult, row) + i * values.axis_stride,
                   ops::topk_value(best[i].place(), state, inputs, *tile.constants, selection));
    static_cast<std::int64_t*>(indices.data)[reducer.offset(kSecondResult, row) + i * indices.axis_stride] =
        best[i].index;
  }
}

// Folds some pieces of the reducer's block, and offers them to a list for each row.
template <class T>
void scan(Reducer<T>& reducer, std::int64_t begin, std::int64_t end, const Tiling& tiling, Shortlist<T>* lists) {
  const Tile<T>& tile = reducer.tile();
  reducer.merge_parts(end - begin, [&](std::int64_t index, Plane<T> states) {
    reducer.load_piece(begin + index);
    reducer.kernels.fold(tile, states);
    for (int row = 0; row < tile.rows; ++row) lists[row].offer(tile, row, (begin + index) * tiling.places);
  });
}

template <class T>
void select_in_whole_rows(const RowProblem& problem, const Tiling& tiling, const Selection& selection) {
  parallel_for(tiling.blocks, tiling.tile_bytes * tiling.pieces, [&](std::int64_t begin, std::int64_t end) {
    Reducer<T> reducer(problem, tiling);
    std::vector<Shortlist<T>> lists(tiling.rows, Shortlist<T>(selection.k));
    for (std::int64_t block = begin; block < end; ++block) {
      reducer.move_to(block);
      scan(reducer, 0, tiling.pieces, tiling, lists.data());
      for (int row = 0; row < reducer.tile().rows; ++row) {
        write_row(problem, selection, reducer, row, lists[row].sorted());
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
  parts.for_each([&] { return Reducer<T>(problem, tiling); },
                 [&](Reducer<T>& reducer, const Part& part) {
                   scan(reducer, part.begin, part.end, tiling, lists_of(part.block, part.index));
                   parts.save(reducer.states(), part.block, part.index);
                 });
  Reducer<T> reducer(problem, tiling);
  for (std::int64_t block = first_block; block < first_block + blocks; ++block) {
    reducer.move_to(block);
    parts.merge(reducer, block);
    for (int row = 0; row < reducer.tile().rows; ++row) {
      Shortlist<T>& list = lists_of(block, 0)[row];
      for (std::int64_t part = 1; part < parts.count(); ++part) list.join(lists_of(block, part)[row]);
      write_row(problem, selection, reducer, row, list.sorted());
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
