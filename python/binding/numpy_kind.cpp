#include "binding/numpy_kind.hpp"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include <array>
#include <string_view>

#include "binding/module.hpp"
#include "core/fail.hpp"

namespace sumexp::python {
namespace {

// In the order of DType.
constexpr std::array kTypeNumbers = {NPY_HALF,  NPY_NOTYPE, NPY_FLOAT, NPY_DOUBLE, NPY_BOOL,  NPY_INT8,  NPY_UINT8,
                                     NPY_INT16, NPY_UINT16, NPY_INT32, NPY_UINT32, NPY_INT64, NPY_UINT64};

class NumPyKind : public ArrayKind {
 public:
  NumPyKind() noexcept : ArrayKind("a NumPy array") {}

  std::optional<Tensor> read(nb::handle object) override {
    auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
    const bool may_be_number = PyArray_TYPE(array) == NPY_OBJECT || PyArray_TYPE(array) == NPY_LONGDOUBLE;
    if (may_be_number && PyArray_NDIM(array) == 0) return {};
    const DType dtype = from_numpy_dtype(reinterpret_cast<PyObject*>(PyArray_DESCR(array)));
    if (!PyArray_ISNOTSWAPPED(array) || !PyArray_ISALIGNED(array)) return {};
    const auto rank = static_cast<std::size_t>(PyArray_NDIM(array));
    Dims strides(std::span(PyArray_STRIDES(array), rank));
    for (std::int64_t& stride : strides) stride >>= std::countr_zero(static_cast<unsigned>(size_of(dtype)));
    const Dims shape(std::span(PyArray_DIMS(array), rank));
    return Tensor({PyArray_DATA(array), dtype, shape, strides, cpu(), PyArray_ISWRITEABLE(array) != 0}, nullptr);
  }

  [[nodiscard]] bool is_number(nb::handle array) const override {
    return PyArray_NDIM(reinterpret_cast<PyArrayObject*>(array.ptr())) == 0;
  }

  [[nodiscard]] bool promotes_integers() const override { return true; }

  // A 0-d result becomes a scalar, as from NumPy's own functions.
  nb::object adopt(const Tensor& tensor) override {
    Dims strides = tensor.strides();
    for (std::int64_t& stride : strides) stride *= size_of(tensor.dtype());
    auto* dtype = reinterpret_cast<PyArray_Descr*>(to_numpy_dtype(tensor.dtype()).release().ptr());
    nb::capsule owner = keeper_of(tensor);
    auto* array = reinterpret_cast<PyArrayObject*>(
        PyArray_NewFromDescr(&PyArray_Type, dtype, tensor.rank(), tensor.shape().begin(), strides.begin(),
                             tensor.data(), tensor.writable() ? NPY_ARRAY_WRITEABLE : 0, nullptr));
    if (array == nullptr || PyArray_SetBaseObject(array, owner.release().ptr()) != 0) throw nb::python_error();
    return nb::steal(PyArray_Return(array));
  }

 protected:
  // Subclasses, such as masked arrays, may mean more than their memory says.
  bool includes(nb::handle type) override { return type.ptr() == reinterpret_cast<PyObject*>(&PyArray_Type); }
};

NumPyKind kind;

const Bindings kImport([](nb::module_& /*module*/) {
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
});

}  // namespace

ArrayKind& numpy_kind() { return kind; }

DType from_numpy_dtype(nb::handle dtype) {
  const auto* description = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  int number = description->type_num;
  if (number == NPY_LONGLONG) number = NPY_INT64;
  if (number == NPY_ULONGLONG) number = NPY_UINT64;
  const auto* found = std::find(kTypeNumbers.begin(), kTypeNumbers.end(), number);
  if (found != kTypeNumbers.end()) return static_cast<DType>(found - kTypeNumbers.begin());
  if (std::string_view(description->typeobj->tp_name).ends_with("bfloat16")) return DType::bfloat16;
  fail(ErrorKind::type, nb::str(dtype).c_str(), " is not supported");
}

nb::object to_numpy_dtype(DType dtype) {
  if (dtype == DType::bfloat16) return imported<"numpy", "dtype">()(imported<"ml_dtypes", "bfloat16">());
  return nb::steal(reinterpret_cast<PyObject*>(PyArray_DescrFromType(kTypeNumbers.at(static_cast<int>(dtype)))));
}

}  // namespace sumexp::python
