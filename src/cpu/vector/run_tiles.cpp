#include "core/layout.hpp"
#include "cpu/memory.hpp"
#include "cpu/threads.hpp"
#include "cpu/vector/entry_points.hpp"
#include "cpu/vector/folder.hpp"
#include "cpu/vector/stored.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

constexpr int kMostKeptPieces = 64;

// The steps of a row operation, for the block that it has moved to.
template <class T>
class Runner : public Folder<T> {
 public:
  Runner(const RowProblem& problem, const Tiling& tiling) : Folder<T>(problem, tiling), problem_(problem) {}

  // Has a block of one long row leave its weights in `out`, and each piece's peak here.
  void keep_piece_peaks(T* peaks) { piece_peaks_ = peaks; }

  void fold(std::int64_t begin, std::int64_t end) {
    this->merge_parts(end - begin, [&](std::int64_t index, Plane<T> states) {
      this->load_piece(begin + index);
      if (piece_peaks_ != nullptr) {
        this->open_out();
        this->keep_weights_in_out();
      }
      this->kernels.fold(this->tile(), states);
      if (piece_peaks_ != nullptr) piece_peaks_[begin + index] = states.data[0];
    });
  }

  void merge_given_states() {
    this->merge_parts(problem_.states_in, [&](std::int64_t index, Plane<T> states) {
      this->load_fields(kStatesIn, index * problem_[kStatesIn].axis_stride, this->kernels.state_fields, states);
    });
  }

  void finish() { this->kernels.finish(this->tile(), this->states(), finished()); }

  // Stores the states, or else finishes and stores the results.
  void conclude() {
    if (problem_[kStatesOut]) return this->store_fields(kStatesOut, this->kernels.state_fields, this->states());
    finish();
    for (const Slot slot : {kResult, kSecondResult}) {
      if (!problem_[slot]) continue;
      const Plane<T> results{finished().line(slot - kResult), 0};
      for (int row = 0; problem_[kTarget] && row < this->tile().rows; ++row) {
        if (this->is_ignored(row)) results.data[row] = 0;
      }
      this->store_fields(slot, 1, results);
    }
  }

  // All steps, for rows of one piece, which is loaded once.
  void run_resident() {
    this->load_piece(0);
    this->open_out();
    this->fold_before_emitting(this->kernels.keeps_weights);
    this->kernels.fold(this->tile(), this->states());
    conclude();
    this->kernels.emit(this->tile(), this->states(), finished());
    this->close_out();
  }

  void emit(std::int64_t begin, std::int64_t end) {
    for (std::int64_t piece = begin; piece < end; ++piece) {
      this->load_piece(piece);
      this->open_out();
      if (piece_peaks_ != nullptr) this->keep_weights_in_out(piece_peaks_ + piece);
      this->kernels.emit(this->tile(), this->states(), finished());
      this->close_out();
    }
  }

 private:
  [[nodiscard]] Plane<T> finished() const { return this->own_fields(); }

  const RowProblem& problem_;
  T* piece_peaks_ = nullptr;
};

bool emits(const RowProblem& problem) { return problem[kOut] && !problem[kStatesOut] && problem.width > 0; }

// Whether long rows skip their second exponential. They must still be cached when it is due. Only softmax does so,
// since it can in place too, and so gives the same bits there.
template <class T>
bool keeps_weights_of_pieces(const RowProblem& problem, const Tiling& tiling) {
  const RowOperand& out = problem[kOut];
  return problem.op == RowOp::softmax && tiling.pieces > 1 && tiling.pieces <= kMostKeptPieces && tiling.along &&
         tiling.rows == 1 && emits(problem) && !problem[kStatesIn] && out.dtype == dtype_of<T> &&
         out.axis_stride == 1 && out.data != problem[kBias].data && out.data != problem[kMask].data;
}

template <class T>
void run_whole_rows(const RowProblem& problem, const Tiling& tiling) {
  parallel_for(tiling.blocks, tiling.tile_bytes * tiling.pieces, [&](std::int64_t begin, std::int64_t end) {
    Runner<T> runner(problem, tiling);
    T piece_peaks[kMostKeptPieces];
    if (keeps_weights_of_pieces<T>(problem, tiling)) runner.keep_piece_peaks(piece_peaks);
    const bool is_resident = tiling.pieces == 1 && !problem[kStatesIn] && emits(problem);
    for (std::int64_t block = begin; block < end; ++block) {
      runner.move_to(block);
      if (is_resident) {
        runner.run_resident();
        continue;
      }
      problem[kStatesIn] ? runner.merge_given_states() : runner.fold(0, tiling.pieces);
      runner.conclude();
      if (emits(problem)) runner.emit(0, tiling.pieces);
    }
  });
}

// Threads fold parts of rows, the caller merges them, and threads emit the parts.
template <class T>
void run_parts(const RowProblem& problem, const Tiling& tiling, std::int64_t part_pieces) {
  const std::int64_t parts = ceil_div(tiling.pieces, part_pieces);
  const int fields = kernels_for<T>(problem.op, tiling).state_fields;
  const std::int64_t size = std::int64_t{fields} * tiling.rows;
  const std::int64_t peaks = keeps_weights_of_pieces<T>(problem, tiling) ? tiling.pieces : 0;
  const std::shared_ptr<void> memory =
      allocate_bytes(tiling.blocks * (parts * size + peaks) * sizeof(T), cpu(), nullptr);
  T* piece_peaks = static_cast<T*>(memory.get()) + tiling.blocks * parts * size;
  const auto saved = [&](std::int64_t block, std::int64_t part) {
    return Patch{static_cast<T*>(memory.get()) + (block * parts + part) * size,
                 dtype_of<T>,
                 fields,
                 tiling.rows,
                 tiling.rows,
                 1};
  };
  const auto for_each_part = [&](auto body) {
    parallel_for(tiling.blocks * parts, tiling.tile_bytes * part_pieces, [&](std::int64_t begin, std::int64_t end) {
      Runner<T> runner(problem, tiling);
      for (std::int64_t task = begin; task < end; ++task) {
        const std::int64_t first = task % parts * part_pieces;
        runner.move_to(task / parts);
        if (peaks > 0) runner.keep_piece_peaks(piece_peaks + task / parts * peaks);
        body(runner, task / parts, task % parts, first, std::min(first + part_pieces, tiling.pieces));
      }
    });
  };

  if (!problem[kStatesIn]) {
    for_each_part([&](Runner<T>& runner, std::int64_t block, std::int64_t part, std::int64_t first, std::int64_t last) {
      runner.fold(first, last);
      store_patch<T>(runner.states(), saved(block, part), nullptr);
    });
  }
  for (std::int64_t block = 0; block < tiling.blocks; ++block) {
    Runner<T> runner(problem, tiling);
    runner.move_to(block);
    const auto restore = [&](std::int64_t part, Plane<T> states) {
      load_patch<T>(saved(block, part), states, nullptr);
    };
    problem[kStatesIn] ? runner.merge_given_states() : runner.merge_parts(parts, restore);
    store_patch<T>(runner.states(), saved(block, 0), nullptr);
    runner.conclude();
  }
  if (!emits(problem)) return;
  for_each_part([&](Runner<T>& runner, std::int64_t block, std::int64_t, std::int64_t first, std::int64_t last) {
    load_patch<T>(saved(block, 0), runner.states(), nullptr);
    runner.finish();
    runner.emit(first, last);
  });
}

template <class T>
void run(const RowProblem& problem, const Tiling& tiling) {
  const std::int64_t part_pieces = pieces_per_part(tiling);
  part_pieces < tiling.pieces ? run_parts<T>(problem, tiling, part_pieces) : run_whole_rows<T>(problem, tiling);
}

}  // namespace

VectorUnit vector_unit() { return {kLanes<float> * sizeof(float), kHasFloat16}; }

void run_tiles(const RowProblem& problem, const Tiling& tiling) {
  problem.accumulator == DType::float32 ? run<float>(problem, tiling) : run<double>(problem, tiling);
}

}  // namespace sumexp::host::SUMEXP_TARGET
