// Which GPUs the machine has, and whether this build can use them. Nothing here starts a context.
#include <array>
#include <vector>

#include "runtime/cuda/driver.hpp"
#include "runtime/plan/compatibility.hpp"
#include "sumexp/device.hpp"
#include "sumexp/gpu.hpp"

namespace sumexp {
namespace {

struct Gpu {
  std::string name;
  std::optional<std::string> obstacle;
};

struct Inventory {
  std::vector<Gpu> gpus;
  std::optional<std::string> obstacle;  // to all of them, which are then not listed
};

Gpu describe(int index) {
  constexpr const char* kDoing = "describing a device";
  CUdevice device = 0;
  gpu::check(SUMEXP_DRIVER(cuDeviceGet)(&device, index), kDoing);
  std::array<char, 256> name{};
  gpu::check(SUMEXP_DRIVER(cuDeviceGetName)(name.data(), name.size(), device), kDoing);
  const auto get = [&](CUdevice_attribute attribute) {
    int value = 0;
    gpu::check(SUMEXP_DRIVER(cuDeviceGetAttribute)(&value, attribute, device), kDoing);
    return value;
  };
  const int capability =
      10 * get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) + get(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  return {name.data(), plan::code_obstacle(capability, SUMEXP_CUDA_ARCHITECTURES, gpu::driver_version(), CUDA_VERSION)};
}

Inventory take_inventory() {
  try {
    int count = 0;
    gpu::check(SUMEXP_DRIVER(cuDeviceGetCount)(&count), "counting the devices");
    Inventory found;
    for (int index = 0; index < count; ++index) found.gpus.push_back(describe(index));
    return found;
  } catch (const Error& error) {
    return {{}, error.what()};
  }
}

// Never destroyed, since other threads may be in a call while the process exits.
const Inventory& inventory() {
  static const auto* const taken = new Inventory(take_inventory());
  return *taken;
}

bool exists(int index) { return index >= 0 && index < cuda_device_count(); }

}  // namespace

int cuda_device_count() { return static_cast<int>(inventory().gpus.size()); }

std::optional<std::string> cuda_unusable_reason(int index) {
  if (exists(index)) return inventory().gpus[index].obstacle;
  return inventory().obstacle.value_or("the number of GPUs is " + std::to_string(cuda_device_count()));
}

std::string cuda_device_name(int index) {
  if (!exists(index)) fail(ErrorKind::runtime, "cuda_device_name: ", *cuda_unusable_reason(index));
  return inventory().gpus[index].name;
}

}  // namespace sumexp
