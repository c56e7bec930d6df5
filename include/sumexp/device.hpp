#pragma once

#include <cstdint>
#include <iosfwd>

namespace sumexp {

enum class DeviceType : std::uint8_t { cpu, cuda };

struct Device {
  DeviceType type = DeviceType::cpu;
  int index = 0;

  [[nodiscard]] constexpr bool is_cuda() const { return type == DeviceType::cuda; }
  friend constexpr bool operator==(Device, Device) = default;
};

constexpr Device cpu() { return {}; }
constexpr Device cuda(int index = 0) { return {DeviceType::cuda, index}; }

// Zero where the build has no CUDA, or the machine no GPU or no driver that is new enough.
int cuda_device_count();

std::ostream& operator<<(std::ostream& stream, Device device);

}  // namespace sumexp
