// sumexp.Tensor, whose work runs on the default stream. sumexp/_tensor.py derives the public class from this one.
#include <nanobind/stl/optional.h>

#include "binding/call.hpp"
#include "binding/dlpack.hpp"
#include "binding/module.hpp"
#include "binding/numpy_kind.hpp"
#include "sumexp/storage.hpp"

namespace sumexp::python {
namespace {

nb::object to_python(const Tensor& tensor) {
  nb::object object = nb::inst_alloc(imported<"sumexp._tensor", "Tensor">());
  new (nb::inst_ptr<Tensor>(object)) Tensor(tensor);
  nb::inst_mark_ready(object);
  return object;
}

// For -1 the CPU, and otherwise that GPU.
Device device_of(std::int64_t gpu) { return gpu < 0 ? cpu() : cuda(static_cast<int>(gpu)); }

class TensorKind : public ArrayKind {
 public:
  TensorKind() noexcept : ArrayKind("a sumexp.Tensor") {}

  std::optional<Tensor> read(nb::handle object) override { return nb::cast<const Tensor&>(object); }
  nb::object adopt(const Tensor& tensor) override { return to_python(tensor); }

 protected:
  bool includes(nb::handle type) override { return derives_from(type, "sumexp._core", "TensorBase"); }
};

TensorKind kind;

// `stream` is the consumer's, or none if it orders the work itself.
nb::object capsule_of(const Tensor& tensor, bool versioned, std::optional<std::uintptr_t> stream) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): DLPack passes streams as integers
  if (stream) share_with_stream(tensor, nullptr, reinterpret_cast<CUstream_st*>(*stream));
  return to_capsule(tensor, versioned);
}

const Definitions kClass([](nb::module_& module) {
  nb::class_<Tensor>(module, "TensorBase")
      .def_prop_ro("shape", [](const Tensor& x) { return to_tuple(x.shape()); })
      .def_prop_ro(
          "strides", [](const Tensor& x) { return to_tuple(x.strides()); }, "In elements.")
      .def_prop_ro(
          "dtype", [](const Tensor& x) { return to_numpy_dtype(x.dtype()); }, "As a NumPy dtype.")
      .def_prop_ro(
          "broadcasted", [](const Tensor& x) { return x.broadcasted(); },
          "Whether a dimension longer than 1 has stride 0.")
      .def_prop_ro("_writable", [](const Tensor& x) { return x.writable(); })
      .def_prop_ro("_gpu", [](const Tensor& x) { return x.device().is_cuda() ? x.device().index : -1; })
      .def(
          "is_contiguous", [](const Tensor& x) { return x.is_contiguous(); }, "Whether it is dense in C order.")
      .def(
          "_slice",
          [](const Tensor& x, int axis, std::int64_t start, std::optional<std::int64_t> stop, std::int64_t step) {
            return to_python(x.slice(axis, {start, stop, step}));
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("_select", [](const Tensor& x, int axis, std::int64_t index) { return to_python(x.select(axis, index)); })
      .def("_unsqueeze", [](const Tensor& x, int axis) { return to_python(x.unsqueeze(axis)); })
      .def("_capsule", capsule_of, nb::arg(), nb::arg().none());
  module.def("release_gpu_cache", release_gpu_cache, nb::call_guard<WithoutGil>());
  module.def("synchronize", [](std::int64_t gpu) { synchronize(device_of(gpu)); }, nb::call_guard<WithoutGil>());
});

template <auto kMake>
nb::object make(Call& call) {
  const Dims shape = call.dims("shape");
  const DType dtype = call.dtype("dtype");
  return to_python(kMake(shape, dtype, device_of(call.integer("device")), {}));
}

const Kernel kEmpty("empty", make<empty>);
const Kernel kZeros("zeros", make<zeros>);
const Kernel kFromNumPy("from_numpy", [](Call& call) { return to_python(call.share(call.next(), "array")); });
const Kernel kToNumPy("to_numpy", [](Call& call) { return numpy_kind().adopt(call.share(call.next(), "tensor")); });

const Kernel kFromDLPack("from_dlpack", [](Call& call) {
  return to_python(named("from_dlpack", [&] { return from_capsule(call.next()); }));
});

const Kernel kForDLPack("for_dlpack", [](Call& call) {
  call.rename("from_dlpack");
  return nb::borrow(call.plain(call.next(), "the array"));
});

const Kernel kPermute("transpose", [](Call& call) {
  const Tensor x = call.share(call.next(), "x");
  return to_python(x.permute(call.dims("axes")));
});

const Kernel kReshape("reshape", [](Call& call) {
  const Tensor x = call.share(call.next(), "x");
  const Dims shape = call.dims("shape");
  return to_python(call.run([&](const Context& context) { return reshape(x, shape, context); }));
});

const Kernel kToDevice("to_device", [](Call& call) {
  const View x = call.array("x");
  const Device device = device_of(call.integer("device"));
  const Tensor moved = [&] {
    const WithoutGil released;
    return to_device(x, device);
  }();
  return to_python(moved);
});

const Kernel kAssign("assign", [](Call& call) {
  const View out = call.out("out");
  const View source = call.array("the value");
  call.run([&](const Context& context) { copy(source, out, context); });
  return call.written();
});

}  // namespace

}  // namespace sumexp::python
