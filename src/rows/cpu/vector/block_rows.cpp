#include "rows/cpu/vector/block_rows.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// One row of a block, as ops::read_extent and ops::read_inputs take it. `kSlotsRead` has a bit for each slot that it
// may have.
template <unsigned kSlotsRead>
struct RowReader {
  struct Source {
    Buffer buffer;
    bool present;
    std::int64_t offset;
    std::int64_t stride;
  };

  [[nodiscard]] SUMEXP_INLINE bool has(Slot slot) const { return (kSlotsRead >> slot & 1U) != 0 && of(slot).present; }
  [[nodiscard]] SUMEXP_INLINE std::int64_t offset(Slot slot) const { return of(slot).offset + row * of(slot).stride; }
  template <class Value>
  [[nodiscard]] SUMEXP_INLINE Value load(Slot slot) const {
    return load_as<Value>(of(slot).buffer.data, of(slot).buffer.dtype, offset(slot));
  }
  [[nodiscard]] SUMEXP_INLINE const Source& of(Slot slot) const { return sources[slot - kTemperature]; }

  Source sources[kSecondUpstream - kTemperature + 1];
  int row;
};

}  // namespace

template <class T>
BlockRows<T>::BlockRows(const RowProblem& problem, const Tiling& tiling)
    : problem_(problem),
      tiling_(tiling),
      row_pitch_(padded<T>(tiling.rows)),
      constants_(ops::constants_for<T>(problem)),
      rows_differ_(problem[kTarget]),
      runs_differ_(problem.settings.windowed) {
  constants_.factor = ops::divided_factor(constants_.factor, problem.settings);
  tile_.constants = &constants_;
  for (int slot = kTemperature; slot <= kSecondUpstream; ++slot) {
    rows_differ_ |= run_stride(static_cast<Slot>(slot)) != 0;
    runs_differ_ |= bool(problem.operands[slot]);
  }
}

template <class T>
void BlockRows<T>::take_memory(Arena& arena) {
  tile_.inputs = {arena.take<T>(kFieldsOf<ops::RowInputs<T>, T> * row_pitch_), row_pitch_};
  tile_.target = targets_ = arena.take<T>(row_pitch_);
  tile_.visible = visible_ = arena.take<ops::Range>(row_pitch_);
  spans_ = {arena.take<T>(2 * row_pitch_), row_pitch_};
  extents_ = arena.take<ops::RowExtent>(tiling_.rows);
}

template <class T>
void BlockRows<T>::read_shared_values() {
  read_rows(1);
  targets_[0] = -1;
  const auto spread = [&](T* line) {
    const Vector<T> value(line[0]);
    for (int row = 0; row < tiling_.rows; row += kLanes<T>) store(value, line + row);
  };
  for (int field = 0; field < kFieldsOf<ops::RowInputs<T>, T>; ++field) spread(tile_.inputs.line(field));
  spread(targets_);
}

template <class T>
void BlockRows<T>::move_to(std::int64_t block) {
  const std::int64_t run = problem_.rows.empty() ? 1 : problem_.rows[tiling_.run_dim];
  const bool follows = tiling_.run_dim == 0 && block == block_ + 1 && first_row_ + tiling_.rows < run;
  const bool is_first = block_ < 0;
  block_ = block;
  if (follows) {
    first_row_ += tiling_.rows;
  } else {
    origins_ = {};
    for (int d = 0; d < problem_.rows.size(); ++d) {
      const std::int64_t steps = d == tiling_.run_dim ? ceil_div<std::int64_t>(run, tiling_.rows) : problem_.rows[d];
      const std::int64_t index = block % steps;
      block /= steps;
      if (d == tiling_.run_dim) {
        first_row_ = index * tiling_.rows;
      } else {
        for (int slot = 0; slot < kSlots; ++slot) origins_[slot] += index * problem_.operands[slot].strides[d];
      }
    }
  }
  tile_.rows = static_cast<int>(std::min<std::int64_t>(tiling_.rows, run - first_row_));
  if (rows_differ_) {
    read_rows(tile_.rows);
  } else if (is_first || (runs_differ_ && !follows)) {
    read_shared_values();
  }
}

template <class T>
[[gnu::flatten]] void BlockRows<T>::read_rows(int count) {
  // Copies, which the stores cannot alias.
  const auto read = [&, settings = problem_.settings, constants = constants_, inputs = tile_.inputs,
                     extents = extents_]<unsigned kSlotsRead>(RowReader<kSlotsRead> reader) {
    constexpr int kUnusedField =
        (kSlotsRead >> kSink & 1U) != 0 ? -1 : int{offsetof(ops::RowInputs<T>, sink) / sizeof(T)};
#pragma GCC unroll 8
    for (int index = kTemperature; index <= kSecondUpstream; ++index) {
      const auto slot = static_cast<Slot>(index);
      reader.sources[slot - kTemperature] = {problem_[slot], problem_.has(slot), offset(slot), run_stride(slot)};
    }
    for (; reader.row < count; ++reader.row) {
      const ops::RowExtent extent = extents[reader.row] = ops::read_extent(reader, settings);
      scatter_fields<T>(ops::read_inputs(reader, extent, settings, constants),
                        [&](int field, T value) SUMEXP_INLINE_LAMBDA {
                          if (field != kUnusedField) inputs.line(field)[reader.row] = value;
                        });
    }
  };
  // A loss over a few classes spends much of its time here.
  const bool is_plain_loss = problem_[kTarget] && !problem_[kTemperature];
  is_plain_loss ? read(RowReader<1U << kTarget | 1U << kUpstream | 1U << kSecondUpstream>{}) : read(RowReader<~0U>{});
}

template <class T>
Plane<const T> BlockRows<T>::clip_to_piece(std::int64_t piece) {
  const std::int64_t first = first_place_ = piece * tiling_.places;
  const int places = tile_.places = static_cast<int>(std::min<std::int64_t>(tiling_.places, problem_.width - first));
  const int rows = tile_.rows;
  ops::Range any = extents_[0].among(first, places);  // covers what some row sees
  int fewest = any.end - any.begin;
  if (problem_[kTarget]) {
    // A loss's row is whole or ignored. With few classes, this loop is a good part of its time.
    for (int row = 0; row < rows; ++row) {
      const int end = extents_[row].ignored ? 0 : places;
      const auto target = static_cast<std::uint64_t>(extents_[row].target - first);
      targets_[row] = static_cast<T>(target < static_cast<std::uint64_t>(end) ? static_cast<int>(target) : -1);
      visible_[row] = {0, end};
      fewest = std::min(fewest, end);
      any.end = std::max(any.end, end);
    }
  } else if (rows_differ_) {
    for (int row = 0; row < rows; ++row) {
      const ops::Range visible = visible_[row] = extents_[row].among(first, places);
      targets_[row] = -1;
      any = {std::min(any.begin, visible.begin), std::max(any.end, visible.end)};
      fewest = std::min(fewest, visible.end - visible.begin);
    }
  } else if (tiling_.along || fewest < places) {
    std::fill_n(visible_, rows, any);
  }
  needed_ = tiling_.along ? any : ops::Range{0, places};
  if (tiling_.along || fewest == places) return {};
  for (int row = 0; row < rows; ++row) {
    spans_.line(0)[row] = static_cast<T>(visible_[row].begin);
    spans_.line(1)[row] = static_cast<T>(visible_[row].end);
  }
  return spans_;
}

template <class T>
bool BlockRows<T>::trim_by_mask(const T* mask) {
  const Vector<T> zero(T{0});
  mask += needed_.begin;
  int length = needed_.end - needed_.begin;
  while (length >= kLanes<T> && lane_bits(load(mask + length - kLanes<T>) != zero) == 0) length -= kLanes<T>;
  while (length > 0 && mask[length - 1] == 0) --length;
  needed_.end = needed_.begin + length;
  for (int row = 0; row < tile_.rows; ++row) {
    visible_[row] = {std::min(visible_[row].begin, needed_.end), std::min(visible_[row].end, needed_.end)};
  }
  bool hides = false;
  for_each_vector<T>(length, [&](int index, auto span) SUMEXP_INLINE_LAMBDA {
    hides |= lane_bits(load(mask + index, span) == zero && first_lanes<T>(std::min(length - index, kLanes<T>))) != 0;
  });
  return hides;
}

template class BlockRows<float>;
template class BlockRows<double>;

}  // namespace sumexp::host::SUMEXP_TARGET
