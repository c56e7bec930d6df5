#include "binding/torch_kind.hpp"

#include "binding/dlpack.hpp"
#include "binding/torch_storages.hpp"
#include "core/fail.hpp"

// Only PyTorch's Python API is used, so the extension is built without it and serves all its versions.
namespace sumexp::python {
namespace {

bool is_true(const nb::object& flag) { return flag.ptr() == Py_True; }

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

class TorchKind : public ArrayKind {
 public:
  TorchKind() noexcept : ArrayKind("a PyTorch tensor") {}

  std::optional<Tensor> read(nb::handle tensor) override {
    const View view = from_dlpack(describe(tensor));
    if (is_true(tensor.attr(interned<"is_neg">())())) return {};
    return Tensor(view, nullptr);
  }

  CUstream_st* stream(Device device) override {
    void* stream = nullptr;
    if (exchange().current_work_stream(kDLCUDA, device.index, &stream) != 0) throw nb::python_error();
    return static_cast<CUstream_st*>(stream);
  }

  [[nodiscard]] bool allocates() const override { return true; }

  // The first two are what compiled PyTorch code allocates with, in half the time of torch.empty_strided.
  // DLPack's allocator would give tensors that cannot be resized, and on which record_stream does nothing.
  Allocation allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override {
    const auto empty_with = [&](nb::handle empty, auto&&... more) {
      nb::object tensor = empty(to_tuple(shape), to_tuple(strides), torch_dtype(dtype), more...);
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
    if (is_only_gpu || nb::cast<int>(imported<"torch._C", "_cuda_getDevice">()()) == device.index) {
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
  return is_true(imported<"torch._C", "_are_functorch_transforms_active">()()) ||
         nb::cast<int>(imported<"torch._C", "_len_torch_dispatch_stack">()()) > 0 ||
         is_true(imported<"torch._C", "_is_tracing">()()) ||
         nb::cast<int>(imported<"torch.autograd", "forward_ad">().attr(interned<"_current_level">())) >= 0;
}

}  // namespace

TorchLayer torch_layer_for(const nb::tuple& arguments) {
  bool has_tensor = false;
  bool requires_grad = false;
  for (const nb::handle argument : arguments) {
    if (ArrayKind::of(argument) != &kind) continue;
    const nb::handle type = argument.type();
    if (!type.is(imported<"torch", "Tensor">()) && !type.is(imported<"torch.nn", "Parameter">())) {
      return TorchLayer::dispatcher;
    }
    has_tensor = true;
    requires_grad = requires_grad || is_true(argument.attr(interned<"requires_grad">()));
  }
  if (has_tensor && is_transforming()) return TorchLayer::dispatcher;
  return requires_grad && is_true(imported<"torch", "is_grad_enabled">()()) ? TorchLayer::autograd : TorchLayer::none;
}

}  // namespace sumexp::python
