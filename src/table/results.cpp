#include "table/results.hpp"

#include "core/checks.hpp"
#include "core/fail.hpp"
#include "tensor/map_call.hpp"

namespace sumexp::table {

Results::Results(const Context& context, const std::optional<View>& out, int index) : context_(context) {
  if (out) tensors_.at(given_ = index).emplace(*out, nullptr);
}

void Results::check_given(const std::function<void(const Visitor&)>& list) const {
  if (given_ == 0 && count_ != 1) fail(ErrorKind::value, "out needs a call with one result, not ", count_);
  const ShapeRule& expected = rule(given_);
  const View& out = *tensors_[given_];
  check_out(out, expected.shape(), expected.dtype, expected.device);
  list([&](const Parameter& parameter) {
    const View* input = array_in(parameter.field);
    if (input == nullptr || is_description(*input) || is_description(out)) return;
    const bool has_places = parameter.role != Role::per_row && parameter.role != Role::shared;
    check_apart(out, *input, parameter.name, expected.in_place && has_places);
  });
}

Tensor& Results::operator[](int index) {
  std::optional<Tensor>& tensor = tensors_.at(index);
  return tensor ? *tensor : tensor.emplace(rule(index).allocate(context_));
}

void Results::deliver(int index, const Tensor& tensor) {
  if (is_description(tensor) || (tensors_.at(index) && tensors_[index]->data() == tensor.data())) {
    (*this)[index];
  } else if (tensors_.at(index) || tensor.dtype() != rule(index).dtype) {
    copy_elements(tensor, (*this)[index], context_);
  } else {
    tensors_[index] = tensor;
  }
}

}  // namespace sumexp::table
