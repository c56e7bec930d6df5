#include "scores/reduction.hpp"

#include <cmath>

#include "core/checks.hpp"
#include "core/fail.hpp"

namespace sumexp {

void read_normalizer(RowCall& call, const Numbers& normalizer, Reduction reduction) {
  if (reduction != Reduction::mean) fail(ErrorKind::value, "normalizer needs the mean reduction");
  if (const View* array = normalizer.array()) {
    if (array->size() != 1) fail(ErrorKind::value, "normalizer must be a scalar, not of shape ", array->shape());
    check_device(*array, call.device(), "normalizer");
    call.settings().divisor = buffer_of(call.floating(*array));
    return;
  }
  const double number = normalizer.number();
  if (!(number >= 0 && std::isfinite(number)))
    fail(ErrorKind::value, "normalizer must be finite and not negative, not ", number);
  call.settings().factor = 1 / number;
}

std::optional<Tensor> divide_by_count(RowCall& call) {
  const std::int64_t rows = call.row_shape().product();
  if (!call.task().problem[kTarget] || rows == 0) {
    call.settings().factor = 1 / static_cast<double>(rows);
    return std::nullopt;
  }
  Tensor divisor = total_target_weight(call.task(), call.context());
  call.settings().divisor = buffer_of(divisor);
  return divisor;
}

void sum_losses(RowCall& call, const View& losses, const View& result, bool has_normalizer) {
  RowSettings scale = call.settings();
  scale.empty_is_zero = has_normalizer;
  sum_rows(losses.restrided({losses.size()}, {1}), 0, result, call.context(), scale);
}

}  // namespace sumexp
