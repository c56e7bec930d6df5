#pragma once

#include <array>
#include <cstdint>

#include "cpu/tiling.hpp"
#include "cpu/vector/patch.hpp"
#include "cpu/vector/tile.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// A thread's window on a problem: it moves to a block, and brings that block's pieces into tiles and back. Operands
// that already lie as the kernels want them are used in place. It holds the thread's scratch memory.
template <class T>
class Block {
 public:
  // Sets aside `spare_fields` values a row for the caller.
  Block(const RowProblem& problem, const Tiling& tiling, int spare_fields);
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() = default;

  [[nodiscard]] const Tile<T>& tile() const { return tile_; }
  [[nodiscard]] Plane<T> spare_fields(int first) const { return {spare_fields_ + first * row_pitch_, row_pitch_}; }
  [[nodiscard]] std::int64_t offset(Slot slot, int row) const { return offsets_[slot] + row * run_stride(slot); }
  [[nodiscard]] bool is_ignored(int row) const { return extents_[row].ignored; }

  void move_to(std::int64_t block);
  void load_piece(std::int64_t piece);
  // Lets emitting take the weights of the fold, for a row of one piece.
  void keep_weights() { tile_.weights = plane(kOutPlane); }
  // Points the tile's `out` at where the piece is emitted, and afterwards brings it from there into the operand.
  void open_out();
  void close_out();

  // Values of each row, whose fields are adjacent in the operand, from its element `first` on.
  void load_fields(Slot slot, std::int64_t first, int fields, Plane<T> to);
  void store_fields(Slot slot, int fields, Plane<const T> from);

 private:
  enum PlaneName : std::uint8_t { kOutPlane = kOut, kSlopePlane, kSparePlane, kPlanes };

  [[nodiscard]] std::int64_t run_stride(Slot slot) const { return problem_[slot].strides[tiling_.run_dim]; }
  [[nodiscard]] Plane<T> plane(int name) const { return {planes_[name], pitch_}; }
  [[nodiscard]] Patch patch_of(Slot slot, int places) const;
  [[nodiscard]] Patch patch_of_fields(Slot slot, std::int64_t first, int fields) const;
  [[nodiscard]] bool is_usable_in_place(const Patch& patch) const;
  [[nodiscard]] Plane<const T> load_operand(Slot slot, int places) const;
  void read_rows(int count);
  // Returns how many of the tile's places the shortest and the longest row keep.
  std::array<int, 2> clip_rows();

  const RowProblem& problem_;
  const Tiling& tiling_;
  ops::Constants<T> constants_;
  bool rows_differ_;
  std::int64_t pitch_;
  std::int64_t row_pitch_;
  std::array<T*, kPlanes> planes_;  // the first are those of the place slots
  T* spare_fields_;
  ops::RowExtent* extents_;
  int* visible_;
  T* lengths_;
  T* targets_;

  std::array<std::int64_t, kSlots> offsets_;
  std::int64_t first_place_ = 0;
  Tile<T> tile_;
};

}  // namespace sumexp::host::SUMEXP_TARGET
