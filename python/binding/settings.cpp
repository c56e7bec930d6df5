#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "binding/module.hpp"
#include "binding/torch_storages.hpp"
#include "sumexp/cpu.hpp"
#include "sumexp/device.hpp"
#include "sumexp/gpu.hpp"

namespace sumexp::python {
namespace {

const Definitions kSettings([](nb::module_& module) {
  module.attr("version") = SUMEXP_VERSION;
  module.attr("has_cuda") = static_cast<bool>(SUMEXP_HAS_CUDA);
  module.def("cuda_device_count", cuda_device_count, "The number of GPUs that sumexp finds.");
  module.def("cuda_device_name", cuda_device_name);
  module.def("cuda_unusable_reason", cuda_unusable_reason, nb::arg("index"), "Why a GPU cannot be used, or None.");
  module.def("cpu_instruction_set", cpu_instruction_set, "The vector instructions of the CPU back end.");
  module.def("get_num_threads", get_num_threads, "The most threads that a CPU call uses.");
  module.def("set_num_threads", set_num_threads, nb::arg("count"), "Sets the most threads that a CPU call uses.");
  module.def(
      "release_cpu_cache", [] { return forget_storages() + release_cpu_cache(); },
      "Returns the memory of freed CPU results to the system, and says how many bytes it was.");
});

}  // namespace
}  // namespace sumexp::python
