#include "rows/cpu/vector/block.hpp"

#include "rows/cpu/vector/scores.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

constexpr std::int64_t kLongRowBytes = 16 << 10;
constexpr int kWritingAhead = 512;  // places
constexpr std::int64_t kRoundStrideBytes = 1024;

void* element(const Buffer& buffer, std::int64_t offset) {
  return static_cast<std::byte*>(buffer.data) + offset * size_of(buffer.dtype);
}

}  // namespace

template <class T>
Block<T>::Block(const RowProblem& problem, const Tiling& tiling, int spare_fields)
    : BlockRows<T>(problem, tiling), pitch_(padded<T>(tiling.along ? tiling.places : tiling.rows)) {
  const std::int64_t plane_size = padded<T>(pitch_ * (tiling.along ? tiling.rows : tiling.places));
  const bool may_hide = problem[kTarget] || problem.settings.empty_is_zero;
  Arena::lay_out([&](Arena& arena) {
    this->take_memory(arena);
    unit_gains_ = arena.take<T>(row_pitch_);
    spare_fields_ = arena.take<T>(spare_fields * row_pitch_);
    for (int slot = 0; slot < kOut; ++slot) {
      if (problem.operands[slot] || (slot == kMask && may_hide)) planes_[slot] = arena.take<T>(plane_size);
    }
    // Some operations are done with a place once they have weighed or emitted it, which saves a plane in the cache.
    if (problem.op == RowOp::softmax || problem.op == RowOp::log_softmax) {
      planes_[kOutPlane] = planes_[kScores];
    } else if (problem[kOut]) {
      planes_[kOutPlane] = is_backward(problem.op) ? planes_[kFirst] : arena.take<T>(plane_size);
    }
    if (problem[kOut] && problem.settings.transforms_x()) planes_[kSlopePlane] = arena.take<T>(plane_size);
    planes_[kSparePlane] = arena.take<T>(std::max(plane_size, spare_fields * row_pitch_));
  });
}

template <class T>
SUMEXP_INLINE Patch Block<T>::patch_of(Slot slot, ops::Range places) const {
  const RowOperand& operand = problem_[slot];
  void* data = element(operand, this->offset(slot) + (first_place_ + places.begin) * operand.axis_stride);
  const Patch patch{
      data, operand.dtype, tile_.rows, places.end - places.begin, run_stride(slot), operand.axis_stride, slot == kMask};
  return tiling_.along ? patch : transposed(patch);
}

template <class T>
SUMEXP_INLINE bool Block<T>::is_used_in_place(Slot slot, const Patch& patch) const {
  const bool is_stored = slot == kFirst || slot == kSecond || slot == kOut;
  if (patch.dtype != (is_stored ? tiling_.stored : dtype_of<T>) || patch.step != 1) return false;
  if (tiling_.along) return true;
  // Lines a round number of bytes apart evict each other, and are written faster one after the other.
  const bool evict = patch.line_stride * size_of(patch.dtype) % kRoundStrideBytes == 0;
  return !(evict && slot == kOut && tiling_.pieces == 1 && patch.dtype == dtype_of<T>);
}

template <class T>
SUMEXP_INLINE Plane<const T> Block<T>::load_operand(Slot slot) const {
  if (!problem_[slot]) return {};

  Patch patch = patch_of(slot, this->needed_);
  if (is_used_in_place(slot, patch)) return {static_cast<const T*>(patch_of(slot, {}).data), patch.line_stride};
  // A broadcast line is loaded once. Scoring overwrites the scores and the mask, so it goes where that happens last.
  const bool is_broadcast = patch.line_stride == 0 && patch.lines > 1;
  const Plane<T> to = is_broadcast ? Plane<T>{plane(slot).line(patch.lines - 1), 0} : plane(slot);
  if (is_broadcast) patch.lines = 1;
  load_patch(patch, Plane<T>{to.data + this->needed_.begin, to.pitch}, planes_[kSparePlane]);
  return to;
}

template <class T>
SUMEXP_INLINE Lookahead Block<T>::lookahead(Slot slot, std::int64_t offset) const {
  const RowOperand& operand = problem_[slot];
  const std::int64_t size = size_of(operand.dtype);
  const std::uintptr_t start = reinterpret_cast<std::uintptr_t>(operand.data) + (this->offset(slot) + offset) * size;
  const Stretch rows{tile_.rows, run_stride(slot) * size};
  const Stretch places{tile_.places, operand.axis_stride * size};
  return tiling_.along ? look_along<kLanes<T>>(start, rows, places) : look_across<kLanes<T>>(start, rows, places);
}

template <class T>
SUMEXP_INLINE Lookahead Block<T>::next_tile_of(Slot slot) const {
  const std::int64_t end = first_place_ + tile_.places;
  const std::int64_t stride = problem_[slot].axis_stride;
  const std::int64_t skipped = slot == kOut ? 0 : this->needed_.begin * stride;  // the next rows' windows start nearby
  return lookahead(slot, end == problem_.width ? this->step_to_next_block(slot) + skipped : end * stride);
}

template <class T>
SUMEXP_INLINE Lookahead Block<T>::out_from(int place) const {
  return lookahead(kOut, (first_place_ + place) * problem_[kOut].axis_stride);
}

template <class T>
void Block<T>::load_piece(std::int64_t piece) {
  Scoring<T> scoring{.transforms = problem_.settings.transforms_x(), .spans = this->clip_to_piece(piece)};
  scoring.mask = load_operand(kMask);
  const bool is_mask_shared = tiling_.along && scoring.mask && (scoring.mask.pitch == 0 || tile_.rows == 1);
  // A loss has to see its target, even a hidden one.
  if (is_mask_shared && !problem_[kTarget] && !this->trim_by_mask(scoring.mask.data)) scoring.mask = {};
  scoring.bias = load_operand(kBias);
  tile_.keys = load_operand(kScores);
  tile_.first = load_operand(kFirst);
  tile_.second = load_operand(kSecond);
  tile_.keep = tile_.slope = {};
  tile_.gains = tile_.inputs.line(0);

  const bool has_peaks = !is_backward(problem_.op) && problem_[kScores];
  const Slot second = has_peaks ? kFirst : kSecond;
  tile_.fold_ahead = {next_tile_of(has_peaks ? kScores : kFirst),
                      problem_[second] ? next_tile_of(second) : Lookahead()};
  tile_.weights = {};
  tile_.weight_peaks = {};

  if (scoring.bias || scoring.mask || scoring.spans) scoring.keep = plane(kMask);
  if (!scoring.keep && !scoring.transforms) return;
  if (scoring.bias || scoring.mask) scoring.ahead = next_tile_of(scoring.bias ? kBias : kMask);
  scoring.keys = plane(kScores);
  if (is_divergence(problem_.op)) scoring.first = plane(kFirst);
  scoring.gains = unit_gains_;
  scoring.slope = plane(kSlopePlane);
  apply_scores(tile_, scoring, tiling_.along);
}

template <class T>
void Block<T>::open_out() {
  const Patch patch = patch_of(kOut, {0, tile_.places});
  const bool is_direct = is_used_in_place(kOut, patch);
  tile_.out = is_direct ? Plane<T>{static_cast<T*>(patch.data), patch.line_stride} : plane(kOutPlane);
  tile_.emit_ahead = {is_direct ? next_tile_of(kOut) : out_from(0), tile_.fold_ahead.first};
}

template <class T>
void Block<T>::fold_before_emitting(bool keeps_weights) {
  // The processor fetches a long row of the result by itself, and at a better time.
  const bool is_long = tiling_.along && tile_.places * std::int64_t{sizeof(T)} > kLongRowBytes;
  const bool is_direct = tile_.out.data != planes_[kOutPlane];
  // The fold is the longer pass, so it takes the result, and leaves a second input to the emit.
  tile_.emit_ahead = {std::exchange(tile_.fold_ahead.second, is_long && is_direct ? Lookahead() : out_from(0)), {}};
  if (!keeps_weights) return;
  tile_.weights = plane(kOutPlane);
  // Weights that outgrow the first cache go into `out` itself, which saves a plane in the second.
  if (!is_long || !is_direct || tile_.out.data == tile_.keys.data || tile_.out.data == tile_.first.data) return;
  tile_.weights = tile_.out;
  tile_.fold_ahead.second = out_from(kWritingAhead);
}

template <class T>
bool Block<T>::writes_out_directly() const {
  return is_used_in_place(kOut, patch_of(kOut, {0, tiling_.places}));
}

template <class T>
void Block<T>::keep_weights_in_out() {
  if (!tiling_.along) tile_.fold_ahead.second = next_tile_of(kOut);
  tile_.weights = tile_.out;
}

template <class T>
void Block<T>::take_weights_from_out(const T* peaks) {
  tile_.weights = tile_.out;
  tile_.weight_peaks = peaks;
  tile_.emit_ahead = {tiling_.along ? Lookahead() : next_tile_of(kOut), {}};
}

template <class T>
void Block<T>::close_out() {
  if (tile_.out.data != planes_[kOutPlane]) return;
  store_patch<T>(tile_.out, patch_of(kOut, {0, tile_.places}), planes_[kSparePlane]);
}

template <class T>
Patch Block<T>::patch_of_fields(Slot slot, std::int64_t first, int fields) const {
  const RowOperand& operand = problem_[slot];
  const std::int64_t field_stride = slot >= kStatesIn || slot == kPrior ? 1 : operand.axis_stride;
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
