#include "binding/numpy_kind.hpp"
#include "runtime/cuda/device_guard.hpp"
#include "runtime/devices.hpp"

namespace sumexp::python {
namespace {

class CuPyKind : public ArrayKind {
 public:
  CuPyKind() noexcept : ArrayKind("a CuPy array") {}

  std::optional<Tensor> read(nb::handle array) override {
    const nb::object memory = array.attr(interned<"data">());
    const DType dtype = from_numpy_dtype(nb::getattr(array, interned<"dtype">()));
    Dims strides = from_tuple(array.attr(interned<"strides">()));
    for (std::int64_t& stride : strides) {
      if (stride % size_of(dtype) != 0) return {};
      stride /= size_of(dtype);
    }
    const Dims shape = from_tuple(array.attr(interned<"shape">()));
    const Device device = cuda(nb::cast<int>(memory.attr(interned<"device_id">())));
    return Tensor({pointer_of<void>(memory), dtype, shape, strides, device}, nullptr);
  }

  CUstream_st* stream(Device device) override {
    return pointer_of<CUstream_st>(imported<"cupy.cuda", "get_current_stream">()(device.index));
  }

  [[nodiscard]] bool promotes_integers() const override { return true; }
  [[nodiscard]] bool allocates() const override { return true; }

  Allocation allocate(const Dims& shape, const Dims& strides, DType dtype, Device device) override {
    check_available(device);
    if constexpr (kHasCuda) {
      const gpu::DeviceGuard guard(device);  // CuPy's own would start a context on the device that it goes back to
      const nb::object memory = imported<"cupy.cuda", "alloc">()(shape.product() * size_of(dtype));
      return {pointer_of<void>(memory), array_over(memory, shape, strides, dtype)};
    }
    return {};
  }

  nb::object adopt(const Tensor& tensor) override {
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data());
    const nb::object memory = imported<"sumexp._cupy", "borrow">()(address, tensor.device().index, keeper_of(tensor));
    return array_over(memory, tensor.shape(), tensor.strides(), tensor.dtype());
  }

 protected:
  bool includes(nb::handle type) override { return derives_from(type, "cupy", "ndarray"); }

 private:
  template <class T>
  static T* pointer_of(nb::handle holder) {
    return reinterpret_cast<T*>(nb::cast<std::uintptr_t>(holder.attr(interned<"ptr">())));
  }

  static nb::object array_over(nb::handle memory, const Dims& shape, const Dims& strides, DType dtype) {
    return imported<"cupy", "ndarray">()(to_tuple(shape), to_numpy_dtype(dtype), memory,
                                         to_tuple(strides, size_of(dtype)));
  }
};

CuPyKind kind;

}  // namespace
}  // namespace sumexp::python
