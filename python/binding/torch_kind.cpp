#include "binding/torch_kind.hpp"

#include <utility>

#include "binding/dlpack.hpp"
#include "binding/module.hpp"
#include "binding/torch_storages.hpp"
#include "binding/torch_threads.hpp"
#include "core/fail.hpp"

// Only PyTorch's Python API is used, so the extension is built without it and serves all its versions.
namespace sumexp::python {
namespace {

// Takes the result of a call of Python's C API, which is quicker than nanobind's wrappers.
nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

bool is_true(PyObject* result) { return checked(result).ptr() == Py_True; }

template <Literal kName>
PyObject* ask_torch() {
  return PyObject_CallNoArgs(imported<"torch._C", kName>().ptr());
}

bool is_plain_type(nb::handle type) {
  return type.is(imported<"torch", "Tensor">()) || type.is(imported<"torch.nn", "Parameter">());
}

const DLPackExchangeAPI& exchange() {
  static const DLPackExchangeAPI* api = nullptr;
  if (api == nullptr) {
    const nb::object capsule = nb::getattr(imported<"torch", "Tensor">(), "__dlpack_c_exchange_api__", nb::none());
    if (capsule.is_none()) fail(ErrorKind::runtime, "PyTorch 2.10 or newer is needed");
    api = static_cast<const DLPackExchangeAPI*>(nb::cast<nb::capsule>(capsule).data());
  }
  return *api;
}

nb::handle torch_dtype(DType dtype) {
  static std::array<nb::handle, static_cast<int>(DType::uint64) + 1> known;
  nb::handle& found = known.at(static_cast<int>(dtype));
  if (!found.is_valid())
    found = nb::getattr(nb::module_::import_("torch"), std::string(name_of(dtype)).c_str()).release();
  return found;
}

// A shape, strides and dtype as PyTorch takes them. Programs repeat theirs, so the last few are kept.
nb::object layout_arguments(const Dims& shape, const Dims& strides, DType dtype) {
  struct Layout {
    Dims shape;
    Dims strides;
    DType dtype = DType::float32;
    nb::handle arguments;
  };
  static std::array<Layout, 4> recent;
  static std::size_t next = 0;
  for (const Layout& layout : recent) {
    if (layout.arguments.is_valid() && layout.dtype == dtype && layout.shape == shape && layout.strides == strides) {
      return nb::borrow(layout.arguments);
    }
  }
  nb::object arguments = nb::make_tuple(to_tuple(shape), to_tuple(strides), torch_dtype(dtype));
  std::exchange(recent.at(next++ % recent.size()), {shape, strides, dtype, arguments.inc_ref()}).arguments.dec_ref();
  return arguments;
}

class TorchKind : public ArrayKind {
 public:
  TorchKind() noexcept : ArrayKind("a PyTorch tensor") {}

  std::optional<Tensor> read(nb::handle tensor) override {
    const View view = from_dlpack(describe(tensor));
    if (is_true(PyObject_CallMethodNoArgs(tensor.ptr(), interned<"is_neg">().ptr()))) return {};
    return Tensor(view, nullptr);
  }

  CUstream_st* stream(Device device) override {
    void* stream = nullptr;
    if (exchange().current_work_stream(kDLCUDA, device.index, &stream) != 0) throw nb::python_error();
    return static_cast<CUstream_st*>(stream);
  }

  [[nodiscard]] const host::ForeignPool* threads() const override { return torch_threads(); }

  [[nodiscard]] bool allocates() const override { return true; }

  // The first two are what compiled PyTorch code allocates with, in half the time of torch.empty_strided.
  // DLPack's allocator would give tensors that cannot be resized, and on which record_stream does nothing.
  Allocation allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override {
    const auto empty_with = [&](nb::handle empty, auto&&... more) {
      nb::object arguments = layout_arguments(shape, strides, dtype);
      if constexpr (sizeof...(more) > 0) arguments = arguments + nb::make_tuple(more...);
      nb::object tensor = checked(PyObject_Call(empty.ptr(), arguments.ptr(), nullptr));
      return Allocation{describe(tensor).data, std::move(tensor)};
    };
    if (!device.is_cuda()) {
      const std::size_t bytes = shape.product() * size_of(dtype);
      const nb::object storage = bytes < kLeastReusedBytes ? nb::object() : unused_storage(bytes);
      if (storage.is_valid()) return empty_with(imported<"sumexp._torch", "empty_on_storage">(), storage);
      Allocation allocation = empty_with(imported<"torch._C._dynamo.guards", "_empty_strided_cpu">());
      if (bytes >= kLeastReusedBytes) remember_storage(allocation.array, bytes);
      return allocation;
    }
    static const bool is_only_gpu = cuda_device_count() == 1;
    if (is_only_gpu || nb::cast<int>(checked(ask_torch<"_cuda_getDevice">())) == device.index) {
      return empty_with(imported<"torch._C._dynamo.guards", "_empty_strided_cuda">());
    }
    return empty_with(imported<"sumexp._torch", "empty_on_gpu">(), device.index);
  }

  nb::object adopt(const Tensor& tensor) override {
    void* object = nullptr;
    if (exchange().managed_tensor_to_py_object_no_sync(to_dlpack(tensor), &object) != 0) throw nb::python_error();
    return nb::steal(static_cast<PyObject*>(object));
  }

  void mark_written(nb::handle tensor) override {
    imported<"torch._C", "_increment_version">()(nb::make_tuple(tensor));
  }

 protected:
  bool includes(nb::handle type) override { return derives_from(type, "torch", "Tensor"); }

 private:
  static DLTensor describe(nb::handle tensor) {
    DLTensor described{};
    if (exchange().dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) {
      const std::string message = nb::str(nb::python_error().value()).c_str();
      throw TensorWithoutMemory(message.substr(0, message.find('\n')));  // a C++ stack trace follows
    }
    return described;
  }
};

TorchKind kind;

bool is_transforming() {
  return is_true(ask_torch<"_are_functorch_transforms_active">()) ||
         nb::cast<int>(checked(ask_torch<"_len_torch_dispatch_stack">())) > 0 || is_true(ask_torch<"_is_tracing">()) ||
         nb::cast<int>(imported<"torch.autograd", "forward_ad">().attr(interned<"_current_level">())) >= 0;
}

// Whether PyTorch's own functions would take this input as it is, and give a result like it: it is a plain, contiguous
// tensor of floats on one of our devices, outside autocast.
bool is_plain_input(nb::handle tensor) {
  if (!is_plain_type(tensor.type()) || is_true(ask_torch<"_is_any_autocast_enabled">())) return false;
  DLTensor described{};
  if (exchange().dltensor_from_py_object_no_sync(tensor.ptr(), &described) != 0) {
    PyErr_Clear();
    return false;
  }
  std::int64_t dense = 1;
  for (int d = described.ndim - 1; d >= 0; dense *= described.shape[d--]) {
    if (described.shape[d] != 1 && described.strides[d] != dense) return false;
  }
  const DLDeviceType device = described.device.device_type;
  return dense > 0 && (described.dtype.code == kDLFloat || described.dtype.code == kDLBfloat) &&
         (device == kDLCPU || (device == kDLCUDA && SUMEXP_HAS_CUDA));
}

const Definitions kTorch([](nb::module_& module) { module.def("is_plain_input", is_plain_input, nb::arg().none()); });

}  // namespace

TorchLayer torch_layer_for(const nb::tuple& arguments) {
  bool has_tensor = false;
  bool requires_grad = false;
  for (const nb::handle argument : arguments) {
    if (ArrayKind::of(argument) != &kind) continue;
    if (!is_plain_type(argument.type())) return TorchLayer::dispatcher;
    has_tensor = true;
    requires_grad = requires_grad || is_true(PyObject_GetAttr(argument.ptr(), interned<"requires_grad">().ptr()));
  }
  if (has_tensor && is_transforming()) return TorchLayer::dispatcher;
  return requires_grad && is_true(ask_torch<"is_grad_enabled">()) ? TorchLayer::autograd : TorchLayer::none;
}

}  // namespace sumexp::python
