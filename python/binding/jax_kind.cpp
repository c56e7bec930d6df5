#include "binding/dlpack.hpp"
#include "core/fail.hpp"
#include "sumexp/storage.hpp"

namespace sumexp::python {
namespace {

// JAX shows no stream, and reuses an array's memory as soon as its own work on it is queued. So a call starts when its
// inputs are ready, and ends when its result is.
class JaxKind : public ArrayKind {
 public:
  JaxKind() noexcept : ArrayKind("a JAX array") {}

  std::optional<Tensor> read(nb::handle array) override {
    if (nb::cast<bool>(array.attr("is_deleted")())) fail(ErrorKind::runtime, "it has been deleted or donated");
    if (!nb::cast<bool>(array.attr("is_fully_addressable"))) fail(ErrorKind::value, "other processes hold parts of it");
    const Tensor tensor = from_capsule(imported<"sumexp._jax", "to_capsule">()(array));
    return Tensor({tensor.data(), tensor.dtype(), tensor.shape(), tensor.strides(), tensor.device(), false},
                  tensor.owner());
  }

  nb::object adopt(const Tensor& tensor) override {
    // JAX would narrow it too, but by a slow call of its own.
    if (tensor.dtype() == DType::int64 && !nb::cast<bool>(imported<"sumexp._jax", "has_64_bits">()())) {
      return adopt(astype(tensor, DType::int32));
    }
    const Tensor dense = tensor.strides() == View::c_strides(tensor.shape()) ? tensor : contiguous(tensor);
    if (dense.device().is_cuda()) {
      const WithoutGil released;
      synchronize(dense.device());
    }
    const DLDevice device = to_dlpack(dense.device());
    return imported<"sumexp._jax", "from_capsule">()(to_capsule(dense, false), +device.device_type, device.device_id);
  }

  nb::object place(nb::object result, const nb::tuple& arguments) override {
    return imported<"sumexp._jax", "place">()(result, arguments);
  }

 protected:
  bool includes(nb::handle type) override {
    return derives_from(type, "jax", "Array") && !derives_from(type, "jax.core", "Tracer");
  }
};

JaxKind kind;

}  // namespace
}  // namespace sumexp::python
