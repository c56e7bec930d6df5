#include "core/layout.hpp"
#include "rows/cpu/vector/entry_points.hpp"
#include "rows/cpu/vector/parts.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cpu/threads.hpp"
#include "runtime/cpu/vector/stored.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

constexpr std::int64_t kMostKeptPieces = 1024;
constexpr std::int64_t kMostKeptPeaks = 64 << 10;

// The steps of a row operation, for the block that it has moved to.
template <class T>
class Runner : public Reducer<T> {
 public:
  Runner(const RowProblem& problem, const Tiling& tiling) : Reducer<T>(problem, tiling), problem_(problem) {}

  // Has the present block, if it can, leave its weights in `out`, and a line here with the peaks of each piece.
  void keep_piece_peaks(Plane<T> peaks) { piece_peaks_ = peaks && this->writes_out_directly() ? peaks : Plane<T>{}; }

  void fold(std::int64_t begin, std::int64_t end) {
    this->merge_parts(end - begin, [&](std::int64_t index, Plane<T> states) {
      this->load_piece(begin + index);
      if (piece_peaks_) {
        this->open_out();
        this->keep_weights_in_out();
      }
      fold_piece(states);
      if (piece_peaks_) std::copy_n(states.data, this->tile().rows, piece_peaks_.line(begin + index));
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
    fold_piece(this->states());
    conclude();
    this->kernels.emit(this->tile(), this->states(), finished());
    this->close_out();
  }

  void emit(std::int64_t begin, std::int64_t end) {
    for (std::int64_t piece = begin; piece < end; ++piece) {
      this->load_piece(piece);
      this->open_out();
      if (piece_peaks_) this->take_weights_from_out(piece_peaks_.line(piece));
      this->kernels.emit(this->tile(), this->states(), finished());
      this->close_out();
    }
  }

 private:
  [[nodiscard]] Plane<T> finished() const { return this->own_fields(); }

  void fold_piece(Plane<T> states) {
    if (this->kernels.prior_fields > 0) {
      this->load_fields(kPrior, 0, this->kernels.prior_fields, states);
      this->kernels.start(this->tile(), states);
    }
    this->kernels.fold(this->tile(), states);
  }

  const RowProblem& problem_;
  Plane<T> piece_peaks_;
};

bool emits(const RowProblem& problem) { return problem[kOut] && !problem[kStatesOut] && problem.width > 0; }

// Room for the peaks of each piece of some blocks, if long rows are to skip their second exponential. They must still
// be cached when it is due. Only softmax does so, since it can in place too, and so gives the same bits there.
template <class T>
class PiecePeaks {
 public:
  PiecePeaks(const RowProblem& problem, const Tiling& tiling, std::int64_t blocks)
      : pitch_(round_up(tiling.rows, tiling.along ? 1 : kLanes<T>)), pieces_(tiling.pieces) {
    const void* out = problem[kOut].data;
    if (problem.op != RowOp::softmax || pieces_ == 1 || pieces_ > kMostKeptPieces ||
        pieces_ * pitch_ > kMostKeptPeaks || !emits(problem) || problem[kStatesIn] || out == problem[kBias].data ||
        out == problem[kMask].data)
      return;
    memory_ = allocate_bytes(blocks * pieces_ * pitch_ * sizeof(T), cpu(), nullptr);
  }

  [[nodiscard]] Plane<T> of_block(std::int64_t block) const {
    return memory_ ? Plane<T>{static_cast<T*>(memory_.get()) + block * pieces_ * pitch_, pitch_} : Plane<T>{};
  }

 private:
  std::int64_t pitch_;
  std::int64_t pieces_;
  std::shared_ptr<void> memory_;
};

template <class T>
void run_whole_rows(const RowProblem& problem, const Tiling& tiling) {
  parallel_for(tiling.blocks, tiling.tile_bytes * tiling.pieces, [&](std::int64_t begin, std::int64_t end) {
    Runner<T> runner(problem, tiling);
    const PiecePeaks<T> peaks(problem, tiling, 1);
    const bool is_resident = tiling.pieces == 1 && !problem[kStatesIn] && emits(problem);
    for (std::int64_t block = begin; block < end; ++block) {
      runner.move_to(block);
      if (is_resident) {
        runner.run_resident();
        continue;
      }
      runner.keep_piece_peaks(peaks.of_block(0));
      problem[kStatesIn] ? runner.merge_given_states() : runner.fold(0, tiling.pieces);
      runner.conclude();
      if (emits(problem)) runner.emit(0, tiling.pieces);
    }
  });
}

// Threads fold parts of some blocks, the caller merges them, and threads emit the parts.
template <class T>
void run_parts(const RowProblem& problem, const Tiling& tiling, const Sharing& sharing, std::int64_t first_block) {
  const std::int64_t blocks = std::min(sharing.blocks, tiling.blocks - first_block);
  const Parts<T> parts(problem, tiling, sharing.pieces, first_block, blocks);
  const PiecePeaks<T> peaks(problem, tiling, blocks);
  const auto make_runner = [&] { return Runner<T>(problem, tiling); };
  if (!problem[kStatesIn]) {
    parts.for_each(make_runner, [&](Runner<T>& runner, const Part& part) {
      runner.keep_piece_peaks(peaks.of_block(part.block - first_block));
      runner.fold(part.begin, part.end);
      parts.save(runner.states(), part.block, part.index);
    });
  }
  for (std::int64_t block = first_block; block < first_block + blocks; ++block) {
    Runner<T> runner(problem, tiling);
    runner.move_to(block);
    problem[kStatesIn] ? runner.merge_given_states() : parts.merge(runner, block);
    parts.save(runner.states(), block, 0);
    runner.conclude();
  }
  if (!emits(problem)) return;
  parts.for_each(make_runner, [&](Runner<T>& runner, const Part& part) {
    runner.keep_piece_peaks(peaks.of_block(part.block - first_block));
    parts.restore(runner.states(), part.block, 0);
    runner.finish();
    runner.emit(part.begin, part.end);
  });
}

template <class T>
void run(const RowProblem& problem, const Tiling& tiling) {
  const Sharing sharing = share_rows(tiling);
  if (sharing.pieces == tiling.pieces) return run_whole_rows<T>(problem, tiling);
  for (std::int64_t block = 0; block < tiling.blocks; block += sharing.blocks)
    run_parts<T>(problem, tiling, sharing, block);
}

}  // namespace

VectorUnit vector_unit() { return {kLanes<float> * sizeof(float), kHasFloat16}; }

void run_tiles(const RowProblem& problem, const Tiling& tiling) {
  problem.accumulator == DType::float32 ? run<float>(problem, tiling) : run<double>(problem, tiling);
}

}  // namespace sumexp::host::SUMEXP_TARGET
