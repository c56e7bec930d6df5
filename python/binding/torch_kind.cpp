#include "binding/torch_kind.hpp"

#include <utility>

#include "binding/dlpack.hpp"
#include "binding/module.hpp"
#include "binding/torch_threads.hpp"
#include "core/fail.hpp"
#include "runtime/cpu/memory.hpp"
#include "runtime/cuda/capture_id.hpp"
#include "runtime/devices.hpp"
#include "sumexp/gpu.hpp"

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
nb::handle private_name() {
  return imported<"sumexp._torch_private", kName>();
}

template <Literal kName>
PyObject* ask_torch() {
  return PyObject_CallNoArgs(private_name<kName>().ptr());
}

// Calls a method of one of PyTorch's classes, which is looked up once.
template <Literal kMethod, Literal kClass = "Tensor">
PyObject* ask(nb::handle object) {
  static nb::handle method;
  if (!method.is_valid()) method = nb::getattr(imported<"torch", kClass>(), interned<kMethod>()).release();
  return PyObject_CallOneArg(method.ptr(), object.ptr());
}

bool is_zero_tensor(nb::handle tensor) {
  return is_true(PyObject_CallOneArg(private_name<"is_zero_tensor">().ptr(), tensor.ptr()));
}

// Whether anything but eager autograd watches operations.
bool is_transforming() {
  return is_true(ask_torch<"is_functorch_active">()) ||
         nb::cast<int>(checked(ask_torch<"count_dispatch_modes">())) > 0 || is_true(ask_torch<"is_jit_tracing">()) ||
         nb::cast<int>(checked(ask_torch<"forward_level">())) >= 0;
}

bool is_plain_type(nb::handle type) {
  return type.is(imported<"torch", "Tensor">()) || type.is(imported<"torch.nn", "Parameter">());
}

const DLPackExchangeAPI& exchange() {
  static const DLPackExchangeAPI* api = nullptr;
  if (api == nullptr) {
    const nb::object capsule = optional_attribute(imported<"torch", "Tensor">(), "__dlpack_c_exchange_api__");
    if (!capsule.is_valid()) fail(ErrorKind::runtime, "PyTorch 2.10 or newer is needed");
    api = static_cast<const DLPackExchangeAPI*>(nb::cast<nb::capsule>(capsule).data());
  }
  return *api;
}

nb::handle torch_dtype(DType dtype) {
  static std::array<nb::handle, static_cast<int>(DType::uint64) + 1> known;
  nb::handle& found = known.at(static_cast<int>(dtype));
  if (!found.is_valid()) found = nb::getattr(import_module("torch"), std::string(name_of(dtype)).c_str()).release();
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

DLTensor describe(nb::handle tensor) {
  DLTensor described{};
  if (exchange().dltensor_from_py_object_no_sync(tensor.ptr(), &described) == 0) return described;
  try {
    throw nb::python_error();
  } catch (const nb::python_error& error) {
    if (!is_refusal(error)) throw;
    const std::string message = nb::str(error.value()).c_str();
    throw TensorWithoutMemory(message.substr(0, message.find('\n')));  // a C++ stack trace follows
  }
}

// PyTorch describes a tensor as its storage's address plus an offset, whether or not there is such memory.
// False for a tensor that stands for zeros.
bool check_memory(nb::handle tensor, const DLTensor& described) {
  std::int64_t last = 0;
  for (int d = 0; d < described.ndim; ++d) {
    if (described.shape[d] == 0) return true;
    last += (described.shape[d] - 1) * described.strides[d];
  }
  const std::int64_t element = described.dtype.bits / 8;
  const std::int64_t offset = nb::cast<std::int64_t>(checked(ask<"storage_offset">(tensor))) * element;
  const std::int64_t needed = offset + (last + 1) * element;
  const auto held =
      nb::cast<std::int64_t>(checked(ask<"nbytes", "UntypedStorage">(checked(ask<"untyped_storage">(tensor)))));
  const bool has_address =
      std::cmp_not_equal(reinterpret_cast<std::uintptr_t>(described.data) + described.byte_offset, offset);
  if (!has_address && is_zero_tensor(tensor)) return false;
  if (held < needed) {
    fail(ErrorKind::runtime, "its storage has been freed or shrunk: it has ", held, " bytes, and the tensor needs ",
         needed);
  }
  if (!has_address) throw TensorWithoutMemory("it has no memory of its own");
  return true;
}

class TorchKind : public ArrayKind {
 public:
  TorchKind() noexcept : ArrayKind("a PyTorch tensor") {}

  std::optional<Tensor> read(nb::handle tensor) override {
    DLTensor described{};
    try {
      described = describe(tensor);
    } catch (const TensorWithoutMemory&) {
      const bool has_escaped =
          nb::cast<bool>(private_name<"is_batched">()(tensor)) && !is_true(ask_torch<"is_functorch_active">());
      if (has_escaped) fail(ErrorKind::runtime, "it has escaped from a function under vmap");
      throw;
    }
    if (!check_memory(tensor, described) || is_true(ask<"is_neg">(tensor))) return {};
    // A weight that is still mapped from its file may lie at any address.
    if (reinterpret_cast<std::uintptr_t>(described.data) % std::max(described.dtype.bits / 8, 1) != 0) return {};
    return Tensor(from_dlpack(described), nullptr);
  }

  CUstream_st* stream(Device device) override {
    void* stream = nullptr;
    if (exchange().current_work_stream(kDLCUDA, device.index, &stream) != 0) throw nb::python_error();
    return static_cast<CUstream_st*>(stream);
  }

  [[nodiscard]] const host::ForeignPool* threads() const override { return &torch_threads(); }

  [[nodiscard]] bool allocates() const override { return true; }

  // The first two are what compiled PyTorch code allocates with, in half the time of torch.empty_strided.
  // DLPack's allocator would give tensors that cannot be resized, and on which record_stream does nothing.
  Allocation allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override {
    const nb::object layout = layout_arguments(shape, strides, dtype);
    nb::object tensor;
    if (!device.is_cuda()) {
      tensor = checked(PyObject_Call(private_name<"empty_on_cpu">().ptr(), layout.ptr(), nullptr));
    } else if (is_current(device)) {
      tensor = checked(PyObject_Call(private_name<"empty_on_current_gpu">().ptr(), layout.ptr(), nullptr));
    } else {
      tensor =
          imported<"torch", "empty_strided">()(layout[0], layout[1], nb::arg("dtype") = layout[2],
                                               nb::arg("device") = imported<"torch", "device">()("cuda", device.index));
    }
    void* const data = describe(tensor).data;
    if (!device.is_cuda()) host::prefer_huge_pages(data, shape.product() * size_of(dtype));
    return {data, std::move(tensor)};
  }

  nb::object adopt(const Tensor& tensor) override {
    void* object = nullptr;
    if (exchange().managed_tensor_to_py_object_no_sync(to_dlpack(tensor), &object) != 0) throw nb::python_error();
    return nb::steal(static_cast<PyObject*>(object));
  }

  void check_writable(nb::handle tensor) override {
    if (is_zero_tensor(tensor)) fail(ErrorKind::runtime, "out is a ZeroTensor, which has no memory to write into");
    if (is_true(ask<"is_inference">(tensor)) && !nb::cast<bool>(imported<"torch", "is_inference_mode_enabled">()())) {
      fail(ErrorKind::runtime, "out is an inference tensor, which cannot be written outside inference mode");
    }
  }

  void mark_written(nb::handle tensor) override { private_name<"increment_versions">()(nb::make_tuple(tensor)); }

 protected:
  bool includes(nb::handle type) override { return derives_from(type, "torch", "Tensor"); }

 private:
  static bool is_current(Device gpu) {
    static const bool is_only_gpu = cuda_device_count() == 1;
    return is_only_gpu || nb::cast<int>(checked(ask_torch<"current_gpu">())) == gpu.index;
  }
};

TorchKind kind;

// Whether PyTorch's own functions would take this input as it is, and give a result like it: it is a plain, contiguous
// tensor of floats on a device that we can use, with no names, and outside autocast, tracing and transforms.
bool is_plain_input(nb::handle tensor) {
  if (!is_plain_type(tensor.type()) || is_true(ask_torch<"is_any_autocast_enabled">())) return false;
  if (is_transforming()) return false;
  if (is_true(PyObject_CallOneArg(private_name<"has_names">().ptr(), tensor.ptr()))) return false;
  DLTensor described{};
  try {
    described = describe(tensor);
  } catch (const TensorWithoutMemory&) {
    return false;
  }
  std::int64_t dense = 1;
  for (int d = described.ndim - 1; d >= 0; dense *= described.shape[d--]) {
    if (described.shape[d] != 1 && described.strides[d] != dense) return false;
  }
  const DLDeviceType device = described.device.device_type;
  return dense > 0 && (described.dtype.code == kDLFloat || described.dtype.code == kDLBfloat) &&
         (device == kDLCPU || (device == kDLCUDA && !cuda_unusable_reason(described.device.device_id)));
}

// Identifies the CUDA graph that the current stream of a GPU is being captured into; 0 for none.
std::uint64_t capture_id(int index) {
  if constexpr (kHasCuda) return gpu::capture_id(cuda(index), kind.stream(cuda(index)));
  return 0;
}

const Bindings kTorch([](nb::module_& module) {
  module.def("is_transforming", is_transforming);
  module.def("capture_id", capture_id);
  module.def("is_plain_input", is_plain_input, nb::arg().none(), nb::call_guard<InCall>());
});

}  // namespace

void check_before_dispatch(nb::handle object, const char* name, bool is_out) {
  if (!is_plain_type(object.type()) || !nb::cast<bool>(private_name<"has_storage">()(object))) return;
  if (is_out) kind.check_writable(object);
  if (nb::cast<bool>(object.attr("is_meta"))) return;
  try {
    check_memory(object, describe(object));
  } catch (const Error& error) {
    fail(error.kind(), "cannot take ", name, ": ", error.what());
  } catch (const TensorWithoutMemory&) {  // NOLINT(bugprone-empty-catch): the dispatcher may still take it
  }
}

TorchLayer torch_layer_for(const nb::tuple& arguments, nb::handle out) {
  bool has_tensor = false;
  bool requires_grad = false;
  const std::size_t count = arguments.size();
  for (std::size_t i = 0; i <= count; ++i) {
    const nb::handle argument = i < count ? PyTuple_GET_ITEM(arguments.ptr(), i) : out;
    if (ArrayKind::of(argument) != &kind) continue;
    if (!is_plain_type(argument.type())) return TorchLayer::dispatcher;
    has_tensor = true;
    requires_grad = requires_grad || is_true(PyObject_GetAttr(argument.ptr(), interned<"requires_grad">().ptr()));
  }
  if (has_tensor && is_transforming()) return TorchLayer::dispatcher;
  return requires_grad && is_true(PyObject_CallNoArgs(imported<"torch", "is_grad_enabled">().ptr()))
             ? TorchLayer::autograd
             : TorchLayer::none;
}

}  // namespace sumexp::python
