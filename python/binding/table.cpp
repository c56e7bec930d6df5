// What the table says without running anything.
#include <nanobind/stl/string_view.h>

#include "binding/module.hpp"
#include "binding/operations.hpp"
#include "binding/options.hpp"
#include "core/layout.hpp"

namespace sumexp::python {
namespace {

using table::Role;
using namespace nb::literals;

class DescriptionKind : public ArrayKind {
 public:
  DescriptionKind() noexcept : ArrayKind("a description") {}

  std::optional<Tensor> read(nb::handle object) override {
    const auto gpu = nb::cast<int>(object.attr("gpu"));
    return Tensor(
        description(dtype_named(nb::cast<std::string_view>(object.attr("dtype"))), from_tuple(object.attr("shape")),
                    from_tuple(object.attr("strides")), gpu < 0 ? cpu() : cuda(gpu)),
        nullptr);
  }
  nb::object adopt(const Tensor& /*tensor*/) override { fail(ErrorKind::type, "a description has no values"); }

 protected:
  bool includes(nb::handle type) override { return derives_from(type, "sumexp._table", "Description"); }
};

DescriptionKind kind;

// The name of a member of sumexp._table.Role, and the default.
struct Describer {
  Role role;

  nb::tuple operator()(const Numbers* numbers) const { return nb::make_tuple("PER_ROW", numbers->number()); }
  nb::tuple operator()(const Axes* axes) const { return nb::make_tuple("AXES", axes->list.value()[0]); }
  nb::tuple operator()(const int* axis) const { return nb::make_tuple("AXIS", *axis); }
  nb::tuple operator()(const std::int64_t* integer) const { return nb::make_tuple("INT", *integer); }
  nb::tuple operator()(const double* number) const { return nb::make_tuple("FLOAT", *number); }
  nb::tuple operator()(const bool* flag) const { return nb::make_tuple("BOOL", *flag); }
  nb::tuple operator()(const Reduction* reduction) const {
    return nb::make_tuple("STR", kReductions.at(static_cast<int>(*reduction)));
  }
  // The others are None by default, or required.
  template <class T>
  nb::tuple operator()(const T* /*field*/) const {
    const auto is = []<class U>(U*) { return std::is_same_v<T, U> || std::is_same_v<T, std::optional<U>>; };
    const char* name = is(static_cast<Dims*>(nullptr))                 ? "INTS"
                       : is(static_cast<double*>(nullptr))             ? "FLOAT"
                       : is(static_cast<DType*>(nullptr))              ? "DTYPE"
                       : is(static_cast<Window*>(nullptr))             ? "WINDOW"
                       : role == Role::per_row                         ? "PER_ROW"
                       : role == Role::shared                          ? "SHARED"
                       : role == Role::broadcast || role == Role::mask ? "BROADCAST"
                                                                       : "ARRAY";
    return nb::make_tuple(name, nb::none());
  }
};

// By name, as the classes of sumexp._table that it is given.
nb::dict describe_table(nb::handle as_definition, nb::handle as_parameter, nb::handle roles) {
  nb::dict entries;
  for (const table::Operation& operation : table::operations()) {
    if (operation.is_internal) continue;
    nb::list parameters;
    nb::list differentiates;
    list_parameters(operation, [&](const table::Parameter& parameter) {
      const auto& [name, field, role, revision] = parameter;
      const nb::tuple described = std::visit(Describer{role}, field);
      parameters.append(
          as_parameter("name"_a = name, "revision"_a = revision, "role"_a = nb::object(roles[nb::object(described[0])]),
                       "default"_a = nb::object(described[1]), "is_scores"_a = role == Role::scores,
                       "is_upstream"_a = role == Role::upstream, "picks_second"_a = role == Role::picks_second));
    });
    for (const char* name : operation.differentiates) {
      if (name != nullptr) differentiates.append(name);
    }
    entries[operation.name] =
        as_definition("parameters"_a = parameters, "backward"_a = operation.backward,
                      "differentiates"_a = differentiates, "has_several_results"_a = operation.has_several_results);
  }
  return entries;
}

// The parameter in which a rule's number lies, and its index there.
nb::object source_of(table::AnyCall& target, const std::int64_t* number) {
  nb::object source = nb::none();
  target.list([&](const table::Parameter& parameter) {
    const auto look_in = [&](const std::int64_t* first, int count) {
      for (int i = 0; i < count; ++i) {
        if (first + i == number) source = nb::make_tuple(parameter.name, i);
      }
    };
    if (const View* array = table::array_in(parameter.field)) {
      look_in(array->shape().begin(), array->rank());
      look_in(array->strides().begin(), array->rank());
    }
    if (const auto* dims = std::get_if<Dims*>(&parameter.field)) look_in((*dims)->begin(), (*dims)->size());
    if (const auto* integer = std::get_if<std::int64_t*>(&parameter.field)) look_in(*integer, 1);
  });
  return source;
}

// For each result: its dtype, and its dimensions from the innermost, with the sources of their sizes and model strides.
nb::list infer(nb::handle name, const nb::tuple& arguments, nb::handle out, bool checks) {
  nb::list rules;
  with_arguments(
      name, arguments, out, nb::none(), [&](Call& /*call*/, table::AnyCall& target, table::Results& results) {
        target.infer(results, checks);
        for (int i = 0; i < results.count(); ++i) {
          const table::ShapeRule& rule = results.rule(i);
          const auto order = dense_order(rule.shape(), rule.model_strides());
          nb::list dimensions;
          for (const int d : std::span(order.data(), rule.rank)) {
            const auto& [size, stride, fixed_size] = rule.dimensions[d];
            dimensions.append(
                nb::make_tuple(d, size ? source_of(target, size) : nb::int_(fixed_size), source_of(target, stride)));
          }
          rules.append(nb::make_tuple(name_of(rule.dtype), dimensions));
        }
      });
  return rules;
}

const Bindings kTable([](nb::module_& module) {
  module.def("describe_table", describe_table);
  module.def("infer", infer, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::call_guard<InCall>());
});

}  // namespace
}  // namespace sumexp::python
