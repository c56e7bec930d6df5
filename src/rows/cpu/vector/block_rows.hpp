#pragma once

#include <array>
#include <cstdint>

#include "rows/cpu/tiling.hpp"
#include "rows/cpu/vector/arena.hpp"
#include "rows/cpu/vector/tile.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// The rows of one block at a time: where they lie, what is known of each, and how much of a piece each one keeps.
template <class T>
class BlockRows {
 public:
  BlockRows(const BlockRows&) = delete;
  BlockRows& operator=(const BlockRows&) = delete;

  [[nodiscard]] const Tile<T>& tile() const { return tile_; }
  [[nodiscard]] std::int64_t offset(Slot slot, int row = 0) const {
    return origins_[slot] + (first_row_ + row) * run_stride(slot);
  }
  [[nodiscard]] bool is_ignored(int row) const { return extents_[row].ignored; }

  void move_to(std::int64_t block);

 protected:
  BlockRows(const RowProblem& problem, const Tiling& tiling);
  ~BlockRows() = default;

  [[nodiscard]] std::int64_t run_stride(Slot slot) const { return problem_[slot].strides[tiling_.run_dim]; }
  // For prefetching only: it is wrong where the next block steps along a third row dimension.
  [[nodiscard]] std::int64_t step_to_next_block(Slot slot) const {
    const bool ends_run = tiling_.run_dim == 0 && first_row_ + tile_.rows == problem_.rows[0];
    return ends_run ? problem_[slot].strides[1] - first_row_ * run_stride(slot) : tile_.rows * run_stride(slot);
  }
  void take_memory(Arena& arena);

  // Sets the tile's places. Returns Scoring::spans.
  Plane<const T> clip_to_piece(std::int64_t piece);
  // Cuts rows short where a mask that they share hides all the rest. Returns whether it hides anything before that.
  bool trim_by_mask(const T* mask);

  const RowProblem& problem_;
  const Tiling& tiling_;
  const std::int64_t row_pitch_;
  Tile<T> tile_;
  std::int64_t first_place_ = 0;
  ops::Range needed_{};  // the places of the tile that have to be loaded

 private:
  void read_rows(int count);
  void read_shared_values();

  ops::Constants<T> constants_;
  // Whether rows, or runs of them, differ in what is known before any place is read.
  bool rows_differ_;
  bool runs_differ_;
  std::int64_t block_ = -2;
  std::int64_t first_row_ = 0;                  // within its run
  std::array<std::int64_t, kSlots> origins_{};  // of the run
  ops::RowExtent* extents_ = nullptr;
  ops::Range* visible_ = nullptr;
  Plane<T> spans_;
  T* targets_ = nullptr;
};

}  // namespace sumexp::host::SUMEXP_TARGET
