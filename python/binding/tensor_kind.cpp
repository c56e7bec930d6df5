// sumexp.Tensor, whose work runs on the default stream. sumexp/_tensor.py derives the public class from this one.
#include <nanobind/stl/optional.h>

#include "binding/dlpack.hpp"
#include "binding/module.hpp"
#include "binding/numpy_kind.hpp"
#include "binding/options.hpp"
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

const Bindings kClass([](nb::module_& module) {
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

// Defines `_core.<name>(*arguments)`. Errors start with `name_in_errors`.
template <class Body>
void define(nb::module_& module, const char* name, const char* name_in_errors, Body body) {
  const auto function = [=](const nb::args& arguments) -> nb::object {
    Call call(name_in_errors, arguments);
    return named(name_in_errors, [&] { return body(call, arguments); });
  };
  module.def(name, function, nb::call_guard<InCall>());
}

const Bindings kFunctions([](nb::module_& module) {
  using Given = const nb::args&;
  for (const auto& [name, make] : {std::pair{"empty", &empty}, std::pair{"zeros", &zeros}}) {
    define(module, name, name, [make = make](Call& call, Given given) {
      const Dims shape = to_dims(call, given[0], "shape");
      return to_python(make(shape, to_dtype(given[1], "dtype"), device_of(nb::cast<int>(given[2])), {}));
    });
  }
  define(module, "from_numpy", "from_numpy",
         [](Call& call, Given given) { return to_python(call.share(given[0], "array")); });
  define(module, "to_numpy", "to_numpy",
         [](Call& call, Given given) { return numpy_kind().adopt(call.share(given[0], "tensor")); });
  define(module, "from_capsule", "from_dlpack", [](Call&, Given given) { return to_python(from_capsule(given[0])); });
  define(module, "with_memory", "from_dlpack",
         [](Call& call, Given given) { return nb::borrow(call.plain(given[0], "the array")); });
  define(module, "transpose", "transpose", [](Call& call, Given given) {
    return to_python(call.share(given[0], "x").permute(to_dims(call, given[1], "axes")));
  });
  define(module, "reshape", "reshape", [](Call& call, Given given) {
    const Tensor x = call.share(given[0], "x");
    const Dims shape = to_dims(call, given[1], "shape");
    const Context context = call.context();
    return to_python(call.run([&] { return reshape(x, shape, context); }));
  });
  define(module, "broadcast_to", "broadcast_to", [](Call& call, Given given) {
    const Tensor x = call.share(given[0], "x");
    const View wide = x.broadcast_to(to_dims(call, given[1], "shape"), to_axis(call, given[2], "ignore_last_dims"));
    const bool writable = wide.writable() && !wide.broadcasted();
    return call.wrap({{wide.data(), wide.dtype(), wide.shape(), wide.strides(), wide.device(), writable}, x.owner()});
  });
  define(module, "to_device", "to_device", [](Call& call, Given given) {
    const View x = call.read(given[0], "x");
    const Device device = device_of(nb::cast<int>(given[1]));
    const Tensor moved = [&] {
      const WithoutGil released;
      return to_device(x, device);
    }();
    return to_python(moved);
  });
  define(module, "assign", "assign", [](Call& call, Given given) {
    const View out = call.read(given[0], "out");
    const View source = call.read(given[1], "the value");
    const Context context = call.context();
    call.run([&] { copy(source, out, context); });
    return nb::none();
  });
});

}  // namespace

}  // namespace sumexp::python
