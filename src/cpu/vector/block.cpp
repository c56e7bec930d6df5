#include "cpu/vector/block.hpp"

#include <utility>

#include "core/layout.hpp"
#include "cpu/memory.hpp"
#include "cpu/vector/kernels.hpp"
#include "cpu/vector/scores.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// One row of a block, as ops::read_extent and ops::read_inputs take it.
template <class T>
struct RowOfBlock {
  const RowProblem& problem;
  const Block<T>& block;
  int row;

  [[nodiscard]] bool has(Slot slot) const { return slot == kQuery ? problem.settings.causal : bool(problem[slot]); }
  [[nodiscard]] std::int64_t offset(Slot slot) const { return block.offset(slot, row); }
  template <class Value>
  [[nodiscard]] SUMEXP_INLINE Value load(Slot slot) const {
    return load_as<Value>(problem[slot].data, problem[slot].dtype, offset(slot));
  }
};

void* element(const Buffer& buffer, std::int64_t offset) {
  return static_cast<std::byte*>(buffer.data) + offset * size_of(buffer.dtype);
}

}  // namespace

template <class T>
Block<T>::Block(const RowProblem& problem, const Tiling& tiling, int spare_fields)
    : problem_(problem), tiling_(tiling), constants_(ops::constants_for<T>(problem)), offsets_() {
  constants_.factor = ops::divided_factor(constants_.factor, problem.settings);
  rows_differ_ = problem.settings.causal;
  for (int slot = kTemperature; slot <= kSecondUpstream; ++slot) rows_differ_ |= bool(problem.operands[slot]);

  // An odd number of cache lines, so that the lines of a plane fall into different sets of the cache.
  constexpr std::int64_t kLine = kCacheLine / sizeof(T);
  const auto padded = [](std::int64_t count) { return (ceil_div(count, kLine) | 1) * kLine; };
  pitch_ = padded(tiling.along ? tiling.places : tiling.rows);
  row_pitch_ = padded(tiling.rows);
  const std::int64_t plane_size =
      padded(std::max(pitch_ * (tiling.along ? tiling.rows : tiling.places), kMostStateFields * row_pitch_));
  const bool hides = problem[kBias] || problem[kLengths] || problem[kTarget] || problem.settings.empty_is_zero;
  const auto is_needed = [&](int name) {
    if (name == kSlopePlane) return problem.settings.softcap != 0;
    return name >= kOutPlane || problem.operands[name] || (name == kMask && hides);
  };
  std::int64_t planes = 0;
  for (int name = 0; name < kPlanes; ++name) planes += is_needed(name) ? 1 : 0;

  constexpr int kInputFields = kFieldsOf<ops::RowInputs<T>, T>;
  const std::int64_t row_bytes = (kInputFields + spare_fields + 2) * sizeof(T) + sizeof(ops::RowExtent) + sizeof(int);
  T* next = reinterpret_cast<T*>(thread_scratch(planes * plane_size * sizeof(T) + row_pitch_ * row_bytes));
  const auto take = [&](std::int64_t count) { return std::exchange(next, next + count); };
  for (int name = 0; name < kPlanes; ++name) planes_[name] = is_needed(name) ? take(plane_size) : nullptr;
  tile_.inputs = {take(kInputFields * row_pitch_), row_pitch_};
  spare_fields_ = take(spare_fields * row_pitch_);
  lengths_ = take(row_pitch_);
  tile_.target = targets_ = take(row_pitch_);
  extents_ = reinterpret_cast<ops::RowExtent*>(next);
  tile_.visible = visible_ = reinterpret_cast<int*>(extents_ + row_pitch_);
  tile_.constants = &constants_;
  if (!rows_differ_) read_rows(tiling.rows);
}

template <class T>
void Block<T>::move_to(std::int64_t block) {
  offsets_ = {};
  tile_.rows = 1;
  for (int d = 0; d < problem_.rows.size(); ++d) {
    const std::int64_t size = problem_.rows[d];
    const std::int64_t step = d == tiling_.run_dim ? tiling_.rows : 1;
    const std::int64_t steps = ceil_div(size, step);
    const std::int64_t index = block % steps * step;
    block /= steps;
    if (d == tiling_.run_dim) tile_.rows = static_cast<int>(std::min(step, size - index));
    for (int slot = 0; slot < kSlots; ++slot) offsets_[slot] += index * problem_.operands[slot].strides[d];
  }
  if (rows_differ_) read_rows(tile_.rows);
}

template <class T>
void Block<T>::read_rows(int count) {
  const Plane<T> inputs = tile_.inputs;
  for (int row = 0; row < count; ++row) {
    const RowOfBlock<T> reader{problem_, *this, row};
    extents_[row] = ops::read_extent(reader, problem_.settings);
    scatter_fields<T>(ops::read_inputs(reader, extents_[row], problem_.settings, constants_),
                      [&](int field, T value) SUMEXP_INLINE_LAMBDA { inputs.line(field)[row] = value; });
  }
}

template <class T>
std::array<int, 2> Block<T>::clip_rows() {
  const auto clipped = [&](std::int64_t length) {
    return static_cast<int>(std::clamp<std::int64_t>(length - first_place_, 0, tile_.places));
  };
  if (!rows_differ_ && problem_.op != RowOp::soft_cross_entropy) {
    const int visible = clipped(problem_.settings.length);
    if (tiling_.along) std::fill_n(visible_, tile_.rows, visible);
    if (!tiling_.along && visible < tile_.places) std::fill_n(lengths_, tile_.rows, static_cast<T>(visible));
    return {visible, visible};
  }
  std::array<int, 2> range{tile_.places, 0};
  for (int row = 0; row < tile_.rows; ++row) {
    const int visible = visible_[row] = clipped(extents_[row].length);
    const std::int64_t target = extents_[row].target - first_place_;
    lengths_[row] = static_cast<T>(visible);
    targets_[row] = static_cast<T>(target >= 0 && target < visible ? target : -1);
    range = {std::min(range[0], visible), std::max(range[1], visible)};
  }
  return range;
}

template <class T>
Patch Block<T>::patch_of(Slot slot, int places) const {
  const RowOperand& operand = problem_[slot];
  void* data = element(operand, offsets_[slot] + first_place_ * operand.axis_stride);
  if (tiling_.along)
    return {data, operand.dtype, tile_.rows, places, run_stride(slot), operand.axis_stride, slot == kMask};
  return {data, operand.dtype, places, tile_.rows, operand.axis_stride, run_stride(slot), slot == kMask};
}

template <class T>
bool Block<T>::is_usable_in_place(const Patch& patch) const {
  return patch.dtype == dtype_of<T> && patch.step == 1 && (tiling_.along || patch.count % kLanes<T> == 0);
}

template <class T>
Plane<const T> Block<T>::load_operand(Slot slot, int places) const {
  if (!problem_[slot]) return {};
  Patch patch = patch_of(slot, places);
  if (is_usable_in_place(patch)) return {static_cast<const T*>(patch.data), patch.line_stride};
  // A broadcast line is loaded once. Scoring overwrites the scores and the mask, so it goes where that happens last.
  const bool is_broadcast = patch.line_stride == 0 && patch.lines > 1;
  const Plane<T> to = is_broadcast ? Plane<T>{plane(slot).line(patch.lines - 1), 0} : plane(slot);
  if (is_broadcast) patch.lines = 1;
  load_patch(patch, to, planes_[kSparePlane]);
  return to;
}

template <class T>
void Block<T>::load_piece(std::int64_t piece) {
  first_place_ = piece * tiling_.places;
  tile_.places = static_cast<int>(std::min<std::int64_t>(tiling_.places, problem_.width - first_place_));
  const auto [shortest, longest] = clip_rows();
  const int places = tiling_.along ? longest : tile_.places;
  tile_.keys = load_operand(kScores, places);
  tile_.first = load_operand(kFirst, places);
  tile_.second = load_operand(kSecond, places);
  tile_.keep = tile_.slope = {};
  tile_.scored = false;

  Scoring<T> scoring{problem_.settings.softcap != 0, load_operand(kBias, places), load_operand(kMask, places)};
  if (!tiling_.along && shortest < tile_.places) scoring.lengths = lengths_;
  if (scoring.bias || scoring.mask || scoring.lengths) scoring.keep = plane(kMask);
  if (!scoring.keep && !scoring.capped) return;
  scoring.keys = plane(kScores);
  if (problem_[kOut]) scoring.slope = plane(kSlopePlane);
  apply_scores(tile_, scoring, tiling_.along);
}

template <class T>
void Block<T>::open_out() {
  const Patch patch = patch_of(kOut, tile_.places);
  tile_.out = is_usable_in_place(patch) ? Plane<T>{static_cast<T*>(patch.data), patch.line_stride} : plane(kOutPlane);
}

template <class T>
void Block<T>::close_out() {
  if (tile_.out.data == planes_[kOutPlane])
    store_patch<T>(tile_.out, patch_of(kOut, tile_.places), planes_[kSparePlane]);
}

template <class T>
Patch Block<T>::patch_of_fields(Slot slot, std::int64_t first, int fields) const {
  return {
      element(problem_[slot], offsets_[slot] + first), problem_[slot].dtype, fields, tile_.rows, 1, run_stride(slot)};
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
