#pragma once

#include "rows/cpu/vector/block_rows.hpp"
#include "rows/cpu/vector/patch.hpp"

namespace sumexp::host::SUMEXP_TARGET {

// A thread's window on a problem: it brings the pieces of a block into tiles and back. Operands that already lie as
// the kernels want them are used in place. It holds the thread's scratch memory.
template <class T>
class Block : public BlockRows<T> {
 public:
  // Sets aside `spare_fields` values a row for the caller.
  Block(const RowProblem& problem, const Tiling& tiling, int spare_fields);

  [[nodiscard]] Plane<T> spare_fields(int first) const { return {spare_fields_ + first * row_pitch_, row_pitch_}; }

  void load_piece(std::int64_t piece);
  // Points the tile's `out` at where the piece is emitted, and afterwards brings it from there into the operand.
  void open_out();
  void close_out();
  // Says that the tile, with `out` open, is folded and then emitted, and whether weights pass from one to the other.
  void fold_before_emitting(bool keeps_weights);
  // Rows of several pieces may leave their weights in the open `out`, if the block writes that directly.
  [[nodiscard]] bool writes_out_directly() const;
  void keep_weights_in_out();
  // `peaks` are those that the piece's fold left.
  void take_weights_from_out(const T* peaks);

  // Several values of each row, from its element `first` on: the fields of a state, or results along the axis.
  void load_fields(Slot slot, std::int64_t first, int fields, Plane<T> to);
  void store_fields(Slot slot, int fields, Plane<const T> from);

 private:
  using BlockRows<T>::problem_, BlockRows<T>::tiling_, BlockRows<T>::tile_, BlockRows<T>::row_pitch_,
      BlockRows<T>::first_place_, BlockRows<T>::run_stride;

  // The first planes are those of the place slots.
  enum PlaneName : std::uint8_t { kOutPlane = kOut, kSlopePlane, kSparePlane, kPlanes };

  [[nodiscard]] Plane<T> plane(int name) const { return {planes_[name], pitch_}; }
  [[nodiscard]] Patch patch_of(Slot slot, ops::Range places) const;
  [[nodiscard]] Patch patch_of_fields(Slot slot, std::int64_t first, int fields) const;
  [[nodiscard]] bool is_used_in_place(Slot slot, const Patch& patch) const;
  [[nodiscard]] Plane<const T> load_operand(Slot slot) const;
  // Over a tile of an operand, which starts `offset` elements after the block does.
  [[nodiscard]] Lookahead lookahead(Slot slot, std::int64_t offset) const;
  [[nodiscard]] Lookahead next_tile_of(Slot slot) const;
  [[nodiscard]] Lookahead out_from(int place) const;

  std::int64_t pitch_;
  std::array<T*, kPlanes> planes_{};
  T* unit_gains_ = nullptr;
  T* spare_fields_ = nullptr;
};

}  // namespace sumexp::host::SUMEXP_TARGET
