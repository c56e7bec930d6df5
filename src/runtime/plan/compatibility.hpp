#pragma once

#include <optional>
#include <string>

// Whether a build runs on a driver and a GPU. Each function says why not, or nothing. Versions are as CUDA writes them:
// 12040 is 12.4.
namespace sumexp::plan {

std::optional<std::string> driver_obstacle(int driver_version, int toolkit_version);

// `capability` is 90 for sm_90. `architectures` are the build's, as CMake names them, with spaces between.
std::optional<std::string> code_obstacle(int capability, const std::string& architectures, int driver_version,
                                         int toolkit_version);

}  // namespace sumexp::plan
