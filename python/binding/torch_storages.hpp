#pragma once

#include <cstddef>

#include "binding/objects.hpp"

// Fresh pages take longer to fault in than to fill, and PyTorch returns large blocks to the system at once. So the
// storages of large CPU results are remembered, up to a bound, and serve again once nothing else refers to them.
// They remain PyTorch's own, which can be resized and shared.
namespace sumexp::python {

inline constexpr std::size_t kLeastReusedBytes = 4 << 20;

void remember_storage(nb::handle tensor, std::size_t bytes);
// An unused storage of exactly this size, or a null object.
nb::object unused_storage(std::size_t bytes);
// Returns how many bytes that freed.
std::size_t forget_storages();

}  // namespace sumexp::python
