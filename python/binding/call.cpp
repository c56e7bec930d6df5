#include "binding/call.hpp"

#include "binding/numpy_kind.hpp"
#include "binding/planning.hpp"
#include "binding/torch_kind.hpp"
#include "core/description.hpp"
#include "sumexp/storage.hpp"
#include "tensor/map_call.hpp"

namespace sumexp::python {
namespace {

// Owns memory that is an array of the caller's library.
struct ArrayOwner {
  void operator()(void* /*data*/) const { release_object(array); }

  nb::handle array;
  View whole;
};

bool same_layout(const View& a, const View& b) {
  return a.data() == b.data() && a.dtype() == b.dtype() && a.shape() == b.shape() && a.strides() == b.strides();
}

}  // namespace

void fail_type(nb::handle object, const char* name, const char* expected) {
  const auto shown = nb::steal<nb::str>(PyUnicode_FromFormat("%.60R", object.ptr()));
  if (!shown.is_valid()) throw nb::python_error();
  fail(ErrorKind::type, name, " must be ", expected, ", not ", shown.c_str());
}

Call::Call(const char* function, const nb::tuple& arguments, nb::handle out)
    : function_(function), arguments_(arguments), out_(out) {
  for (const nb::handle argument : arguments) {
    ArrayKind* const kind = ArrayKind::of(argument);
    if (kind == nullptr || kind->is_number(argument)) continue;
    kind_ = kind;
    return;
  }
  kind_ = ArrayKind::of(out);
  if (kind_ == nullptr) kind_ = &numpy_kind();
}

std::optional<Tensor> Call::read_as_it_is(nb::handle object, const char* name) {
  ArrayKind* kind = ArrayKind::of(object);
  if (kind == nullptr) return {};
  try {
    std::optional<Tensor> tensor = kind->read(object);
    if (tensor && tensor->device().is_cuda() && kind != kind_) {
      // The two libraries' streams are not ordered against each other.
      fail(ErrorKind::type, "it is ", kind->name(), " on ", tensor->device(), ", but the input is ", kind_->name());
    }
    return tensor;
  } catch (const Error& error) {
    fail(error.kind(), "cannot take ", name, ": ", error.what());
  } catch (const TensorWithoutMemory& error) {
    throw TensorWithoutMemory(std::string(function_) + ": cannot take " + name + ": " + error.what());
  }
}

Call::Plain Call::read_plain(nb::handle object, const char* name) {
  nb::handle array = object;
  std::optional<Tensor> tensor = read_as_it_is(array, name);
  if (!tensor) {
    array = copies_.emplace_back(imported<"sumexp._inputs", "as_array">()(object, function_, name));
    tensor = read_as_it_is(array, name);
    if (!tensor) fail_type(object, name, "an array");
    const bool is_list = PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
    if (device_.is_cuda() && is_list) tensor = to_device(*tensor, device_, context());
  }
  if (!device_.is_cuda()) device_ = tensor->device();
  elements_ += std::min(tensor->size(), kLongCall);
  return {std::move(*tensor), array};
}

View Call::read(nb::handle object, const char* name) {
  View view = read_plain(object, name).view;
  if (!device_.is_cuda() || view.rank() != 0 || view.device().is_cuda()) return view;
  if (is_description(view)) return description(view.dtype(), {}, {}, device_);
  // A copy would wait for the GPU, and could not be captured in a graph.
  const Context prepared = context();
  View scalar = empty({}, view.dtype(), device_, prepared);
  fill(scalar, view.data(), prepared);
  return scalar;
}

Tensor Call::lend(nb::handle object, const char* name) {
  return {lent_.emplace_back(read_plain(object, name)).view, nullptr};
}

Tensor Call::share(nb::handle object, const char* name) {
  const auto [view, array] = read_plain(object, name);
  if (view.owner()) return {view, nullptr};
  return {view, std::shared_ptr<PyObject>(array.inc_ref().ptr(), release_object)};
}

std::optional<View> Call::read_out() {
  if (out_.is_none()) return {};
  ArrayKind* const kind = ArrayKind::of(out_);
  if (kind == nullptr && !nb::isinstance(out_, imported<"numpy", "ndarray">())) fail_type(out_, "out", "an array");
  if (kind != nullptr) kind->check_writable(out_);
  Plain plain = read_plain(out_, "out");
  if (!plain.array.is(out_)) out_copy_ = plain.array;
  return std::move(plain.view);
}

nb::object Call::written() {
  if (out_copy_.is_valid()) {
    out_[nb::ellipsis()] = out_copy_;
  } else {
    ArrayKind::of(out_)->mark_written(out_);
  }
  return nb::borrow(out_);
}

Context Call::context() {
  Context context(device_.is_cuda() ? kind_->stream(device_) : nullptr);
  if (kind_->allocates()) context.allocator = this;
  apply_planning(context);
  return context;
}

Tensor Call::allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) {
  const WithGil acquired;
  Allocation allocation = kind_->allocate(shape, strides, dtype, device);
  const View view(allocation.data, dtype, shape, strides, device);
  return {view, std::shared_ptr<void>(allocation.data, ArrayOwner{allocation.array.release(), view})};
}

nb::object Call::wrap(const Tensor& result) {
  const auto* owner = std::get_deleter<ArrayOwner>(result.owner());
  if (owner != nullptr && same_layout(owner->whole, result)) return nb::borrow(owner->array);
  for (const auto& [view, array] : lent_) {
    if (same_layout(view, result)) return nb::borrow(array);
  }
  return kind_->place(kind_->adopt(result), arguments_);
}

}  // namespace sumexp::python
