#include "rows/cpu/vector/patch.hpp"

#include "runtime/cpu/vector/stored.hpp"

namespace sumexp::host::SUMEXP_TARGET {
namespace {

// Calls `whole(index)` for vectors that cover a contiguous line, the last overlapping, or else `single(index)`.
template <class T, bool kVectorizes, class WholeBody, class SingleBody>
SUMEXP_INLINE void walk_line(const Patch& patch, WholeBody whole, SingleBody single) {
  if constexpr (kVectorizes) {
    if (patch.step == 1 && patch.count >= kLanes<T>) {
      const int last = patch.count - kLanes<T>;
      for (int i = 0; i < last; i += kLanes<T>) whole(i);
      return whole(last);
    }
  }
  for (int i = 0; i < patch.count; ++i) single(i);
}

template <class T, class Stored>
void load_lines(Patch patch, Plane<T> to) {
  for (int line = 0; line < patch.lines; ++line) {
    const Stored* source = static_cast<const Stored*>(patch.data) + line * patch.line_stride;
    T* destination = to.line(line);
    walk_line<T, kConvertsInRegisters<T, Stored>>(
        patch, [&](auto i) SUMEXP_INLINE_LAMBDA { store(load_as_vector<T>(source + i), destination + i); },
        [&](int i) SUMEXP_INLINE_LAMBDA { destination[i] = convert<T>(source[i * patch.step]); });
  }
}

template <class T, class Stored>
void load_mask_lines(Patch patch, Plane<T> to) {
  for (int line = 0; line < patch.lines; ++line) {
    const Stored* source = static_cast<const Stored*>(patch.data) + line * patch.line_stride;
    T* destination = to.line(line);
    const auto whole = [&](auto i) SUMEXP_INLINE_LAMBDA {
      const hn::Rebind<std::int32_t, Tag<T>> words;
      const auto bytes = hn::LoadU(hn::Rebind<std::uint8_t, Tag<T>>(), source + i);
      const auto bits = hn::Min(hn::PromoteTo(words, bytes), hn::Set(words, 1));
      if constexpr (sizeof(T) == sizeof(std::int32_t)) {
        store<T>(hn::ConvertTo(Tag<T>(), bits), destination + i);
      } else {
        store<T>(hn::PromoteTo(Tag<T>(), bits), destination + i);
      }
    };
    walk_line<T, sizeof(Stored) == 1>(
        patch, whole, [&](int i) SUMEXP_INLINE_LAMBDA { destination[i] = source[i * patch.step] != 0 ? 1 : 0; });
  }
}

template <class T, class Stored>
void store_lines(Plane<const T> from, Patch patch) {
  for (int line = 0; line < patch.lines; ++line) {
    const T* source = from.line(line);
    Stored* destination = static_cast<Stored*>(patch.data) + line * patch.line_stride;
    walk_line<T, kConvertsInRegisters<T, Stored>>(
        patch, [&](auto i) SUMEXP_INLINE_LAMBDA { store_as(load(source + i), destination + i); },
        [&](int i) SUMEXP_INLINE_LAMBDA { destination[i * patch.step] = convert<Stored>(source[i]); });
  }
}

// One long line, if the lines of both sides follow each other without a gap.
Patch joined(Patch patch, std::int64_t pitch) {
  if (pitch == patch.count && patch.line_stride == patch.step * patch.count) {
    patch.count *= patch.lines;
    patch.lines = 1;
  }
  return patch;
}

bool runs_across_lines(const Patch& patch) { return patch.step != 1 && patch.line_stride == 1 && patch.lines > 1; }

}  // namespace

template <class T>
void load_patch(const Patch& patch, Plane<T> to, T* spare) {
  if (runs_across_lines(patch)) {
    Plane<const T> source{static_cast<const T*>(patch.data), patch.step};
    if (patch.dtype != dtype_of<T> || patch.is_mask) {
      load_patch<T>(transposed(patch), {spare, patch.lines}, nullptr);
      source = {spare, patch.lines};
    }
    return transpose(source, patch.count, patch.lines, to);
  }
  const Patch lines = joined(patch, to.pitch);
  if (!patch.is_mask) return visit_floating(patch.dtype, [&]<class S>(S) { load_lines<T, S>(lines, to); });
  visit(patch.dtype, [&]<class S>(S) {
    if constexpr (std::is_integral_v<S>) {
      load_mask_lines<T, hwy::UnsignedFromSize<sizeof(S)>>(lines, to);
    } else {
      load_mask_lines<T, S>(lines, to);
    }
  });
}

template <class T>
void store_patch(Plane<const T> from, const Patch& patch, T* spare) {
  if (!runs_across_lines(patch)) {
    return visit_floating(patch.dtype, [&]<class S>(S) { store_lines<T, S>(from, joined(patch, from.pitch)); });
  }
  if (patch.dtype == dtype_of<T>)
    return transpose(from, patch.lines, patch.count, {static_cast<T*>(patch.data), patch.step});
  transpose(from, patch.lines, patch.count, {spare, patch.lines});
  store_patch<T>({spare, patch.lines}, transposed(patch), nullptr);
}

template void load_patch(const Patch&, Plane<float>, float*);
template void load_patch(const Patch&, Plane<double>, double*);
template void store_patch(Plane<const float>, const Patch&, float*);
template void store_patch(Plane<const double>, const Patch&, double*);

}  // namespace sumexp::host::SUMEXP_TARGET
