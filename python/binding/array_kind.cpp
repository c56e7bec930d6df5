#include "binding/array_kind.hpp"

#include <unordered_map>
#include <utility>

namespace sumexp::python {
namespace {

ArrayKind* first_kind = nullptr;

}  // namespace

nb::capsule keeper_of(const Tensor& tensor) {
  return {new std::shared_ptr<void>(tensor.owner()),
          [](void* held) noexcept { delete static_cast<std::shared_ptr<void>*>(held); }};
}

ArrayKind::ArrayKind(const char* name) noexcept : name_(name), next_(std::exchange(first_kind, this)) {}

ArrayKind* ArrayKind::of_type(nb::handle type) {
  static std::pair<PyObject*, ArrayKind*> last;  // a call asks about each of its arrays several times
  if (type.ptr() == last.first) return last.second;
  static std::unordered_map<PyObject*, ArrayKind*> known;
  auto found = known.find(type.ptr());
  if (found == known.end()) {
    ArrayKind* kind = first_kind;
    while (kind != nullptr && !kind->includes(type)) kind = kind->next_;
    found = known.emplace(type.inc_ref().ptr(), kind).first;  // held, so that no other type can take its address
  }
  last = *found;
  return last.second;
}

bool ArrayKind::derives_from(nb::handle type, const char* module, const char* name) {
  const nb::handle imported = PyDict_GetItemString(PyImport_GetModuleDict(), module);
  const nb::object base = imported.is_valid() ? optional_attribute(imported, name) : nb::object();
  if (!base.is_valid()) return false;
  const int derives = PyObject_IsSubclass(type.ptr(), base.ptr());
  if (derives < 0) throw nb::python_error();
  return derives != 0;
}

}  // namespace sumexp::python
