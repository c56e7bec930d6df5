#include "cpu/vector/block.hpp"

#include "cpu/vector/scores.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

constexpr std::int64_t kMostScratchWeightBytes = 16 << 10;
constexpr std::size_t kRoundStrideBytes = 1024;

void* element(const Buffer& buffer, std::int64_t offset) {
  return static_cast<std::byte*>(buffer.data) + offset * size_of(buffer.dtype);
}

}  // namespace

template <class T>
Block<T>::Block(const RowProblem& problem, const Tiling& tiling, int spare_fields)
    : BlockRows<T>(problem, tiling), pitch_(padded<T>(tiling.along ? tiling.places : tiling.rows)) {
  const std::int64_t plane_size = padded<T>(pitch_ * (tiling.along ? tiling.rows : tiling.places));
  const bool may_hide = problem[kTarget] || problem.settings.empty_is_zero;
  Carver::carve([&](Carver& carver) {
    this->take_memory(carver);
    spare_fields_ = carver.take<T>(spare_fields * row_pitch_);
    for (int slot = 0; slot < kPlaceSlots; ++slot) {
      if (problem.operands[slot] || (slot == kMask && may_hide)) planes_[slot] = carver.take<T>(plane_size);
    }
    if (problem[kOut] && problem.settings.softcap != 0) planes_[kSlopePlane] = carver.take<T>(plane_size);
    planes_[kSparePlane] = carver.take<T>(std::max(plane_size, spare_fields * row_pitch_));
  });
  this->read_shared_values();
}

template <class T>
SUMEXP_INLINE Patch Block<T>::patch_of(Slot slot, int places) const {
  const RowOperand& operand = problem_[slot];
  void* data = element(operand, this->offset(slot) + first_place_ * operand.axis_stride);
  const Patch patch{data, operand.dtype, tile_.rows, places, run_stride(slot), operand.axis_stride, slot == kMask};
  return tiling_.along ? patch : transposed(patch);
}

template <class T>
SUMEXP_INLINE bool Block<T>::is_used_in_place(Slot slot, const Patch& patch) const {
  const bool is_stored = slot == kFirst || slot == kSecond || slot == kOut;
  if (patch.dtype != (is_stored ? tiling_.stored : dtype_of<T>) || patch.step != 1) return false;
  if (tiling_.along) return true;
  // Lines a round number of bytes apart evict each other, so a tile that is read several times is worth a copy.
  // Pieces are emitted into scratch, which leaves time to fetch their result.
  const bool evict = patch.line_stride * sizeof(T) % kRoundStrideBytes == 0;
  return patch.count % kLanes<T> == 0 && (tiling_.pieces > 1 ? slot != kOut : !evict);
}

template <class T>
SUMEXP_INLINE Plane<const T> Block<T>::load_operand(Slot slot) const {
  if (!problem_[slot]) return {};
  Patch patch = patch_of(slot, this->needed_places_);
  if (is_used_in_place(slot, patch)) return {static_cast<const T*>(patch.data), patch.line_stride};
  // A broadcast line is loaded once. Scoring overwrites the scores and the mask, so it goes where that happens last.
  const bool is_broadcast = patch.line_stride == 0 && patch.lines > 1;
  const Plane<T> to = is_broadcast ? Plane<T>{plane(slot).line(patch.lines - 1), 0} : plane(slot);
  if (is_broadcast) patch.lines = 1;
  load_patch(patch, to, planes_[kSparePlane]);
  return to;
}

template <class T>
SUMEXP_INLINE Lookahead Block<T>::lookahead(Slot slot, std::int64_t offset) const {
  const RowOperand& operand = problem_[slot];
  const std::int64_t size = size_of(operand.dtype);
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(operand.data) + (this->offset(slot) + offset) * size;
  const std::int64_t row_bytes = run_stride(slot) * size;
  const std::int64_t place_bytes = operand.axis_stride * size;
  const bool side_by_side = row_bytes != 0 && std::abs(row_bytes) < std::abs(place_bytes);
  constexpr int kWidth = kLanes<T>;
  if (tiling_.along && !side_by_side) return {start, place_bytes * kWidth, 0, row_bytes};
  if (!tiling_.along && side_by_side)
    return {start, row_bytes * kWidth, row_bytes * round_up(tile_.rows, kWidth), place_bytes};
  // Vectors run against the operand's order, so each takes an equal share of the tile's span, unless that is sparse.
  if (tiling_.along) return {start, place_bytes / tile_.rows * kWidth, 0, place_bytes / tile_.rows * tile_.places};
  if (row_bytes <= place_bytes * (tile_.places + kWidth))
    return {start, row_bytes * kWidth / std::max(tile_.places, 1), 0, 0};
  return {start, place_bytes * kWidth, place_bytes * round_up(tile_.places, kWidth), row_bytes};
}

template <class T>
void Block<T>::load_piece(std::int64_t piece) {
  Scoring<T> scoring{.capped = problem_.settings.softcap != 0, .lengths = this->clip_to_piece(piece)};
  scoring.mask = load_operand(kMask);
  const bool is_mask_shared = tiling_.along && scoring.mask && (scoring.mask.pitch == 0 || tile_.rows == 1);
  if (is_mask_shared && !this->trim_by_mask(scoring.mask.data)) scoring.mask = {};
  scoring.bias = load_operand(kBias);
  tile_.keys = load_operand(kScores);
  tile_.first = load_operand(kFirst);
  tile_.second = load_operand(kSecond);
  tile_.keep = tile_.slope = {};
  tile_.scored = false;

  const std::int64_t end = first_place_ + tile_.places;
  const auto next_tile_of = [&](Slot slot) SUMEXP_INLINE_LAMBDA {
    return lookahead(slot, end == problem_.width ? tile_.rows * run_stride(slot) : end * problem_[slot].axis_stride);
  };
  const bool has_peaks =
      problem_.op != RowOp::softmax_backward && problem_.op != RowOp::log_softmax_backward && problem_[kScores];
  const Slot second = has_peaks ? kFirst : kSecond;
  tile_.ahead = {next_tile_of(has_peaks ? kScores : kFirst), problem_[second] ? next_tile_of(second) : Lookahead(this),
                 Lookahead(this)};

  if (scoring.bias || scoring.mask || scoring.lengths) scoring.keep = plane(kMask);
  if (!scoring.keep && !scoring.capped) return;
  scoring.keys = plane(kScores);
  scoring.slope = plane(kSlopePlane);
  apply_scores(tile_, scoring, tiling_.along);
}

template <class T>
void Block<T>::open_out() {
  const Patch patch = patch_of(kOut, tile_.places);
  tile_.out =
      is_used_in_place(kOut, patch) ? Plane<T>{static_cast<T*>(patch.data), patch.line_stride} : plane(kOutPlane);
  tile_.ahead.output = lookahead(kOut, first_place_ * problem_[kOut].axis_stride);
}

template <class T>
void Block<T>::fold_before_emitting(bool keeps_weights) {
  tile_.is_folded = true;
  if (!keeps_weights) return;
  tile_.weights = plane(kOutPlane);
  // Weights that outgrow the first cache go into `out` itself, which saves a plane in the second.
  const bool is_large = tiling_.along && tile_.places * std::int64_t{sizeof(T)} > kMostScratchWeightBytes;
  const auto is_out = [&](Plane<const T> other) { return other.data == tile_.out.data; };
  if (!is_large || is_out(tile_.weights) || is_out(tile_.keys) || is_out(tile_.first)) return;
  tile_.weights = tile_.out;
  tile_.ahead.output = Lookahead(this);
}

template <class T>
void Block<T>::keep_weights_in_out(const T* peaks) {
  tile_.weights = tile_.out;
  tile_.weight_peaks = peaks;
  tile_.ahead.output = Lookahead(this);
}

template <class T>
void Block<T>::close_out() {
  if (tile_.out.data != planes_[kOutPlane]) return;
  store_patch<T>(tile_.out, patch_of(kOut, tile_.places), planes_[kSparePlane]);
}

template <class T>
Patch Block<T>::patch_of_fields(Slot slot, std::int64_t first, int fields) const {
  const RowOperand& operand = problem_[slot];
  const std::int64_t field_stride = slot >= kStatesIn ? 1 : operand.axis_stride;
  return {
      element(operand, this->offset(slot) + first), operand.dtype, fields, tile_.rows, field_stride, run_stride(slot)};
}

template <class T>
void Block<T>::load_fields(Slot slot, std::int64_t first, int fields, Plane<T> to) {
  load_patch(patch_of_fields(slot, first, fields), to, planes_[kSparePlane]);
}

template <class T>
void Block<T>::store_fields(Slot slot, int fields, Plane<const T> from) {
  store_patch(from, patch_of_fields(slot, 0, fields), planes_[kSparePlane]);
}

template class Block<float>;
template class Block<double>;

}  // namespace sumexp::host::SUMEXP_TARGET
