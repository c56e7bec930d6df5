#include "scores/options.hpp"

#include <algorithm>
#include <cmath>

#include "core/broadcast.hpp"
#include "core/checks.hpp"
#include "core/convert.hpp"
#include "core/description.hpp"
#include "core/fail.hpp"
#include "core/layout.hpp"

namespace sumexp {
namespace {

void check_positive(double value, const char* name) {
  if (!(value > 0 && std::isfinite(value))) fail(ErrorKind::value, name, " must be finite and positive, not ", value);
}

void check_integer(const View& view, const char* name) {
  if (is_floating(view.dtype()) || view.dtype() == DType::boolean) {
    fail(ErrorKind::type, name, " must be integers, not ", view.dtype());
  }
}

// Only the CPU can look inside an array without waiting. On a GPU, a bad value makes its row NaN.
template <class T, class Check>
void check_values(const View& view, Check check) {
  if (view.device().is_cuda() || is_description(view)) return;
  Dims shape = without_repeats(view, view.rank()).shape();
  Dims strides = view.strides();
  sort_and_merge(shape, std::array{&strides});
  visit(view.dtype(), [&]<class Stored>(Stored) {
    const auto* values = static_cast<const Stored*>(view.data());
    for_each_offset(shape, strides, [&](std::int64_t offset) { check(convert<T>(values[offset])); });
  });
}

void read_lengths(RowCall& call, const Numbers& lengths) {
  const std::int64_t width = call.shape()[call.single_axis("lengths")];
  if (const View* array = lengths.array()) {
    check_integer(*array, "lengths");
    call.read_rows(kLengths, *array, "lengths");
    return;
  }
  const double length = lengths.number();
  if (length != std::floor(length)) fail(ErrorKind::value, "lengths must be whole numbers, not ", length);
  call.settings().length = static_cast<std::int64_t>(std::clamp(length, 0.0, static_cast<double>(width)));
}

void read_window(RowCall& call, Window window, bool causal) {
  const char* name = causal ? "causal" : "window";
  const Dims& shape = call.shape();
  const int keys = shape.size() - 1;
  if (keys < 1 || call.single_axis(name) != keys) {
    fail(ErrorKind::value, name, " needs the last axis of at least two dimensions, in shape ", shape);
  }
  Dims strides = Dims::filled(shape.size(), 0);
  strides[keys - 1] = 1;
  call.bind(kQuery, {}, strides);
  const std::int64_t open = shape[keys] + shape[keys - 1];
  const auto reach = [&](std::optional<std::int64_t> side) { return std::clamp(side.value_or(open), -open, open); };
  const std::int64_t diagonal = shape[keys] - shape[keys - 1];
  call.settings().windowed = true;
  call.settings().window_begin = diagonal - reach(window.left);
  call.settings().window_end = diagonal + std::min(reach(window.right), causal ? 0 : open) + 1;
}

void read_sink(RowCall& call, const Numbers& sink) {
  if (const View* array = sink.array()) {
    if (array->dtype() == DType::float64) call.widen_for(DType::float64);
    call.read_rows(kSink, call.floating(*array), "sink");
  } else {
    call.settings().sink = sink.number();
  }
}

}  // namespace

void list_scores(const table::Visitor& each, SoftmaxOptions& options) {
  using enum table::Role;
  each({"axis", &options.axis});
  list_scaling(each, options);
  each({"bias", &options.bias, broadcast});
  each({"mask", &options.mask, mask});
  each({"lengths", &options.lengths, per_row});
  each({"causal", &options.causal});
  each({"dtype", &options.dtype});
  each({"window", &options.window, plain, 2});
  each({"sink", &options.sink, per_row, 2});
}

// The GPU's quick kernels take masks of single bytes. Narrowing a small one costs a large call next to nothing.
void read_mask(RowCall& call, const std::optional<View>& mask) {
  constexpr std::int64_t kLeastPlaces = 1 << 21;
  constexpr std::int64_t kLeastUses = 64;
  if (!mask) return;
  call.read_places(kMask, *mask, "mask");
  call.settings().empty_is_zero = true;
  const std::int64_t places = call.shape().product();
  if (!call.device().is_cuda() || size_of(mask->dtype()) == 1 || places < kLeastPlaces) return;
  if (without_repeats(*mask, mask->rank()).size() > places / kLeastUses) return;
  call.read_places(kMask, call.converted(*mask, DType::boolean), "mask");
}

double checked_softcap(const std::optional<double>& softcap, const char* name) {
  if (softcap) check_positive(*softcap, name);
  return softcap.value_or(0);
}

void read_scaling(RowCall& call, const Numbers& temperature, const std::optional<double>& softcap) {
  if (const View* array = temperature.array()) {
    if (array->dtype() == DType::float64) call.widen_for(DType::float64);
    call.read_rows(kTemperature, call.floating(*array), "temperature");
    check_values<double>(*array, [](double value) { check_positive(value, "temperature"); });
  } else {
    check_positive(temperature.number(), "temperature");
    call.settings().temperature = temperature.number();
  }
  call.settings().softcap = checked_softcap(softcap, "softcap");
}

void read_scores(RowCall& call, const SoftmaxOptions& options) {
  read_scaling(call, options.temperature, options.softcap);
  if (options.bias) {
    if (options.bias->dtype() == DType::boolean) fail(ErrorKind::type, "bias is bool: pass it as mask= to hide places");
    call.widen_for(options.bias->dtype());
    call.read_places(kBias, call.floating(*options.bias), "bias");
    call.settings().biased = true;
  }
  read_mask(call, options.mask);
  if (options.lengths) read_lengths(call, *options.lengths);
  if (options.causal || options.window) read_window(call, options.window.value_or(Window{}), options.causal);
  if (options.sink) read_sink(call, *options.sink);
  call.settings().empty_is_zero = options.bias || options.mask || options.lengths || options.causal || options.window;
}

void check_targets(RowCall& call, const View& target, const Dims& shape) {
  check_integer(target, "target");
  check_same_shape(target, shape, "target");
  check_device(target, call.device(), "target");
  const std::int64_t classes = call.settings().classes;
  const std::int64_t ignored = call.settings().ignore_index;
  check_values<std::int64_t>(target, [=](std::int64_t index) {
    if (static_cast<std::uint64_t>(index) >= static_cast<std::uint64_t>(classes) && index != ignored) {
      fail(ErrorKind::index, "target ", index, " is out of range for ", classes, " classes");
    }
  });
}

}  // namespace sumexp
