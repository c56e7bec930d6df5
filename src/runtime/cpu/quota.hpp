#pragma once

#include <filesystem>
#include <optional>

namespace sumexp::host {

// The cores' worth of time that this process's control groups allow, rounded up, if any of them sets a limit.
// `root` stands for the root of the file system.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace sumexp::host
