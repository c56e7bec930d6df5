// The half of Call that deals with arrays and memory.
#include "binding/call.hpp"

#include "binding/numpy_kind.hpp"
#include "binding/planning.hpp"
#include "binding/torch_kind.hpp"
#include "sumexp/storage.hpp"

namespace sumexp::python {
namespace {

// Owns memory that is an array of the caller's library.
struct ArrayOwner {
  void operator()(void* /*data*/) const {
    const nb::gil_scoped_acquire acquired;
    array.dec_ref();
  }

  nb::handle array;
  View whole;
};

bool same_layout(const View& a, const View& b) {
  return a.data() == b.data() && a.dtype() == b.dtype() && a.shape() == b.shape() && a.strides() == b.strides();
}

}  // namespace

Call::Call(const char* name, const nb::tuple& arguments) : name_(name), arguments_(arguments) {
  for (const nb::handle argument : arguments) {
    kind_ = ArrayKind::of(argument);
    if (kind_ != nullptr) break;
  }
}

std::optional<Tensor> Call::read_as_it_is(nb::handle object, const char* role) {
  ArrayKind* kind = ArrayKind::of(object);
  if (kind == nullptr) return {};
  if (kind_ == nullptr) kind_ = kind;
  try {
    std::optional<Tensor> tensor = kind->read(object);
    if (tensor && tensor->device().is_cuda() && kind != kind_) {
      // The two libraries' streams are not ordered against each other.
      sumexp::fail(ErrorKind::type, "it is ", kind->name(), " on ", tensor->device(), ", but the input is ",
                   kind_->name());
    }
    return tensor;
  } catch (const Error& error) {
    fail(error.kind(), "cannot take ", role, ": ", error.what());
  } catch (const nb::python_error& error) {
    fail(ErrorKind::value, "cannot take ", role, ": ", nb::str(error.value()).c_str());
  } catch (const TensorWithoutMemory& error) {
    throw TensorWithoutMemory(std::string(name_) + ": cannot take " + role + ": " + error.what());
  }
}

View Call::read(nb::handle object, const char* role) {
  std::optional<Tensor> tensor = read_as_it_is(object, role);
  if (!tensor) {
    copies_.push_back(imported<"sumexp._inputs", "as_array">()(object, name_, role));
    tensor = read_as_it_is(copies_.back(), role);
    if (!tensor) fail_type(object, role, "an array");
    PyObject* given = object.ptr();
    const bool has_no_device =
        PyList_Check(given) || PyTuple_Check(given) || PyFloat_Check(given) || PyLong_Check(given);
    if (device_.is_cuda() && has_no_device && !tensor->device().is_cuda())
      tensor = to_device(*tensor, device_, context());
  }
  if (tensor->owner()) owners_.push_back(tensor->owner());
  if (!device_.is_cuda()) device_ = tensor->device();
  elements_ += std::min(tensor->size(), kLongCall);
  return static_cast<const View&>(*tensor);
}

Tensor Call::share(nb::handle object, const char* role) {
  const std::size_t copies = copies_.size();
  const std::size_t owners = owners_.size();
  const View view = read(object, role);
  if (owners_.size() > owners) return {view, owners_.back()};
  const nb::handle array = copies_.size() > copies ? copies_.back() : object;
  return {view, std::shared_ptr<void>(array.inc_ref().ptr(), [](void* held) {
            if (!nb::is_alive()) return;
            const nb::gil_scoped_acquire acquired;
            Py_DECREF(held);
          })};
}

View Call::out(const char* role) {
  out_ = next();
  if (ArrayKind::of(out_) == nullptr && !nb::isinstance(out_, imported<"numpy", "ndarray">())) {
    fail_type(out_, role, "an array");
  }
  const std::size_t copies = copies_.size();
  const View view = read(out_, role);
  if (copies_.size() > copies) out_copy_ = copies_.back();
  return view;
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
  if (kind_ == nullptr) kind_ = &numpy_kind();
  Context context(device_.is_cuda() ? kind_->stream(device_) : nullptr);
  if (kind_->allocates()) context.allocator = this;
  apply_planning(context);
  return context;
}

Tensor Call::allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) {
  const nb::gil_scoped_acquire acquired;
  Allocation allocation = kind_->allocate(shape, strides, dtype, device);
  const View view(allocation.data, dtype, shape, strides, device);
  return {view, std::shared_ptr<void>(allocation.data, ArrayOwner{allocation.array.release(), view})};
}

nb::object Call::wrap(const Tensor& result) {
  const auto* owner = std::get_deleter<ArrayOwner>(result.owner());
  if (owner != nullptr && same_layout(owner->whole, result)) return nb::borrow(owner->array);
  return kind_->adopt(result);
}

}  // namespace sumexp::python
