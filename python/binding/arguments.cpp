#include "binding/arguments.hpp"

#include "binding/options.hpp"
#include "core/convert.hpp"
#include "sumexp/storage.hpp"

namespace sumexp::python {
namespace {

using table::Role;

// Such as a Fraction or a Decimal.
bool is_other_number(nb::handle object) {
  return PyType_GetSlot(Py_TYPE(object.ptr()), Py_nb_float) != nullptr && PySequence_Check(object.ptr()) == 0 &&
         ArrayKind::of(object) == nullptr && !nb::isinstance(object, imported<"numpy", "generic">());
}

// Converts one object to each type that a parameter may have.
struct Reader {
  Call& call;
  nb::handle object;
  const char* name;
  Role role;

  template <class T>
  using As = std::type_identity<T>;

  template <class T>
  void operator()(T* field) const {
    *field = read(As<T>());
  }
  template <class T>
  void operator()(std::optional<T>* field) const {
    if (!object.is_none()) field->emplace(read(As<T>()));
  }

  [[nodiscard]] double read(As<double> /*type*/) const { return to_number(call, object, name); }
  [[nodiscard]] std::int64_t read(As<std::int64_t> /*type*/) const { return to_integer(call, object, name); }
  [[nodiscard]] bool read(As<bool> /*type*/) const { return to_flag(call, object, name); }
  [[nodiscard]] Dims read(As<Dims> /*type*/) const { return to_dims(call, object, name); }
  [[nodiscard]] int read(As<int> /*type*/) const { return to_axis(call, object, name); }
  [[nodiscard]] Axes read(As<Axes> /*type*/) const {
    return object.is_none() ? Axes::all() : Axes(std::optional(to_dims(call, object, name)));
  }
  [[nodiscard]] Window read(As<Window> /*type*/) const { return to_window(call, object, name); }
  [[nodiscard]] DType read(As<DType> /*type*/) const { return to_dtype(object, name); }
  [[nodiscard]] Reduction read(As<Reduction> /*type*/) const { return to_reduction(object); }
  [[nodiscard]] Tensor read(As<Tensor> /*type*/) const { return call.lend(object, name); }

  [[nodiscard]] bool takes_integers_as_floats() const {
    if (role == Role::upstream) return PyLong_Check(object.ptr());
    const ArrayKind* kind = ArrayKind::of(object);
    return role == Role::scores && (kind == nullptr || kind->promotes_integers());
  }

  [[nodiscard]] View read(As<View> /*type*/) const {
    View view = call.read(object, name);
    if (role == Role::mask && is_floating(view.dtype())) {
      fail(ErrorKind::type, "a mask of dtype ", view.dtype(),
           " is ambiguous: pass mask != 0 to keep its non-zero places, or bias= if it is additive");
    }
    const bool is_integer = !is_floating(view.dtype()) && view.dtype() != DType::boolean;
    if (is_integer && takes_integers_as_floats()) {
      const Context context = call.context();
      view = call.run([&] { return astype(view, DType::float64, context); });
    }
    return view;
  }

  [[nodiscard]] Numbers read(As<Numbers> /*type*/) const {
    if (PyFloat_Check(object.ptr()) || PyLong_Check(object.ptr())) return to_number(call, object, name);
    const View view = call.read_or_scalar(object, name);
    if (view.rank() != 0 || view.device().is_cuda()) return view;
    // A scalar on the host serves a call on any device.
    if (is_description(view)) return 1.0;  // its value is unknown, and 1 is valid for every option
    return visit(view.dtype(), [&]<class T>(T) { return convert<double>(*static_cast<const T*>(view.data())); });
  }

  // Python's own numbers yield to the other operand's dtype. NumPy's scalars keep theirs, as 0-d arrays.
  [[nodiscard]] Operand read(As<Operand> /*type*/) const {
    if (PyBool_Check(object.ptr())) return object.ptr() == Py_True;
    if (PyLong_Check(object.ptr())) {
      if (std::int64_t number = 0; nb::try_cast(object, number)) return number;
      if (std::uint64_t number = 0; nb::try_cast(object, number)) return number;
    } else if (!PyFloat_CheckExact(object.ptr()) && !is_other_number(object)) {
      return call.read_or_scalar(object, name);
    }
    return to_number(call, object, name);
  }

  // From a tuple of its fields.
  [[nodiscard]] Shard read(As<Shard> /*type*/) const {
    Shard shard{nb::cast<std::int64_t>(object[0]), nb::cast<std::int64_t>(object[1])};
    if (!object[2].is_none()) shard.states = call.read(object[2], "states");
    return shard;
  }

  // From a sumexp._torch.shards.Vocabulary.
  [[nodiscard]] HeadShard read(As<HeadShard> /*type*/) const {
    const auto field = [&](const char* attribute) { return nb::cast<std::int64_t>(object.attr(attribute)); };
    return {field("first"), field("size"), field("widest"), [&call = call, vocabulary = object](const Tensor& states) {
              const WithGil acquired;
              return call.share(vocabulary.attr("gather")(call.wrap(states)), "states");
            }};
  }
};

}  // namespace

void read_arguments(Call& call, table::AnyCall& target, const nb::tuple& values, nb::handle internal) {
  PyObject* const* next = &PyTuple_GET_ITEM(values.ptr(), 0);
  PyObject* const* const end = next + values.size();
  std::vector<std::pair<Reader, table::Field>> upstream_on_host;
  const auto read = [&](const table::Parameter& parameter) {
    PyObject* object = nullptr;
    if (parameter.revision != table::kInternal) {
      if (next != end) object = *next++;
    } else if (!internal.is_none()) {
      object = PyDict_GetItemString(internal.ptr(), parameter.name);
    }
    if (object == nullptr) return;
    const Reader reader{call, object, parameter.name, parameter.role};
    std::visit(reader, parameter.field);
    if (parameter.role == Role::upstream && !call.device().is_cuda()) {
      upstream_on_host.emplace_back(reader, parameter.field);
    }
  };
  target.list(std::cref(read));
  // Upstream gradients come first, before any array has said that numbers and lists belong on a GPU.
  if (!call.device().is_cuda()) return;
  for (const auto& [reader, field] : upstream_on_host) std::visit(reader, field);
}

}  // namespace sumexp::python
