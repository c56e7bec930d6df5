#pragma once

#include <string>

namespace sumexp {

// The model of a GPU. Throws unless `index` is below cuda_device_count().
std::string cuda_device_name(int index);

}  // namespace sumexp
