#include "binding/dlpack.hpp"

#include <array>
#include <type_traits>

#include "core/fail.hpp"

namespace sumexp::python {
namespace {

// In the order of DType.
constexpr std::array kTypeCodes = {kDLFloat, kDLBfloat, kDLFloat, kDLFloat, kDLBool, kDLInt, kDLUInt,
                                   kDLInt,   kDLUInt,   kDLInt,   kDLUInt,  kDLInt,  kDLUInt};

template <class Managed>
constexpr bool kVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
template <class Managed>
constexpr const char* kFresh = kVersioned<Managed> ? "dltensor_versioned" : "dltensor";
template <class Managed>
constexpr const char* kUsed = kVersioned<Managed> ? "used_dltensor_versioned" : "used_dltensor";

DType dtype_from(DLDataType type) {
  for (std::size_t i = 0; i < kTypeCodes.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (type.code == kTypeCodes[i] && type.bits == 8 * size_of(dtype) && type.lanes == 1) return dtype;
  }
  fail(ErrorKind::type, type.code == kDLComplex ? "complex" : "float", +type.bits, " is not supported");
}

Device device_from(DLDevice device) {
  switch (device.device_type) {
    case kDLCPU:
    case kDLCUDAHost: return cpu();
    case kDLCUDA:
    case kDLCUDAManaged: return cuda(device.device_id);
    default: fail(ErrorKind::value, "DLPack device type ", +device.device_type, " is neither the CPU nor CUDA");
  }
}

template <class Managed>
void release(Managed* managed) {
  if (managed->deleter != nullptr) managed->deleter(managed);
}

template <class Managed>
Tensor take(nb::handle capsule) {
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kFresh<Managed>));
  if (managed == nullptr) throw nb::python_error();
  bool writable = true;
  if constexpr (kVersioned<Managed>) {
    if (managed->version.major != DLPACK_MAJOR_VERSION) {
      fail(ErrorKind::value, "DLPack version ", managed->version.major, " is not supported");
    }
    writable = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) == 0;
  }
  const View view = from_dlpack(managed->dl_tensor, writable);
  PyCapsule_SetName(capsule.ptr(), kUsed<Managed>);
  return {view, std::shared_ptr<Managed>(managed, release<Managed>)};
}

template <class Managed>
Managed* share(const Tensor& tensor) {
  auto* held = new Tensor(tensor);
  auto* managed = new Managed{};
  managed->manager_ctx = held;
  managed->deleter = [](Managed* self) {
    delete static_cast<Tensor*>(self->manager_ctx);
    delete self;
  };
  managed->dl_tensor = {.data = held->data(),
                        .device = to_dlpack(held->device()),
                        .ndim = held->rank(),
                        .dtype = {static_cast<std::uint8_t>(kTypeCodes.at(static_cast<int>(held->dtype()))),
                                  static_cast<std::uint8_t>(8 * size_of(held->dtype())), 1},
                        .shape = const_cast<std::int64_t*>(held->shape().begin()),
                        .strides = const_cast<std::int64_t*>(held->strides().begin()),
                        .byte_offset = 0};
  if constexpr (kVersioned<Managed>) {
    managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed->flags = held->writable() ? 0 : DLPACK_FLAG_BITMASK_READ_ONLY;
  }
  return managed;
}

template <class Managed>
nb::object wrap(const Tensor& tensor) {
  return nb::steal(PyCapsule_New(share<Managed>(tensor), kFresh<Managed>, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, kFresh<Managed>) == 0) return;  // a consumer took it over
    release(static_cast<Managed*>(PyCapsule_GetPointer(capsule, kFresh<Managed>)));
  }));
}

}  // namespace

View from_dlpack(const DLTensor& tensor, bool writable) {
  const auto rank = static_cast<std::size_t>(tensor.ndim);
  const Dims shape(std::span(tensor.shape, rank));
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          dtype_from(tensor.dtype),
          shape,
          tensor.strides != nullptr ? Dims(std::span(tensor.strides, rank)) : View::c_strides(shape),
          device_from(tensor.device),
          writable};
}

Tensor from_capsule(nb::handle capsule) {
  const bool versioned = PyCapsule_IsValid(capsule.ptr(), kFresh<DLManagedTensorVersioned>) != 0;
  return versioned ? take<DLManagedTensorVersioned>(capsule) : take<DLManagedTensor>(capsule);
}

DLDevice to_dlpack(Device device) { return {device.is_cuda() ? kDLCUDA : kDLCPU, device.index}; }

DLManagedTensorVersioned* to_dlpack(const Tensor& tensor) { return share<DLManagedTensorVersioned>(tensor); }

nb::object to_capsule(const Tensor& tensor, bool versioned) {
  return versioned ? wrap<DLManagedTensorVersioned>(tensor) : wrap<DLManagedTensor>(tensor);
}

}  // namespace sumexp::python
