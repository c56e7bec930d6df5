#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "binding/module.hpp"
#include "sumexp/cpu.hpp"
#include "sumexp/device.hpp"
#include "sumexp/gpu.hpp"

namespace sumexp::python {
namespace {

const Bindings kSettings([](nb::module_& module) {
  module.attr("version") = SUMEXP_VERSION;
  module.attr("has_cuda") = static_cast<bool>(SUMEXP_HAS_CUDA);
  module.def("cuda_device_count", cuda_device_count);
  module.def("cuda_device_name", cuda_device_name);
  module.def("cuda_unusable_reason", cuda_unusable_reason, nb::arg("index"), "Why a GPU cannot be used, or None.");
  module.def("cpu_instruction_set", cpu_instruction_set);
  module.def("get_num_threads", get_num_threads);
  module.def("set_num_threads", set_num_threads, nb::arg("count"));
  module.def("release_cpu_cache", release_cpu_cache);
});

}  // namespace
}  // namespace sumexp::python

// By this name threadpoolctl tells the extension from others called _core.
extern "C" [[gnu::visibility("default")]] const char* sumexp_version() { return SUMEXP_VERSION; }
