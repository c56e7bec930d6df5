#pragma once

#include <optional>
#include <string>

namespace sumexp {

// The model of a GPU. Throws unless `index` is below cuda_device_count().
std::string cuda_device_name(int index);

// Why calls on a GPU would throw, such as an old driver or a chip that this build has no code for; nothing if they can
// run. It starts the driver but no context, and is cheap after its first call.
std::optional<std::string> cuda_unusable_reason(int index);

}  // namespace sumexp
