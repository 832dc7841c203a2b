// mlx_lattice.backend.cpu._native. Its functions trust their callers to have checked shapes and
// index ranges.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding/primitive.h"

using namespace lattice;
using namespace lattice::binding;

NB_MODULE(_native, module) {
  module.attr("mlx_version") = LATTICE_MLX_VERSION;
  module.def("isa", [] { return Machine::from_environment().simd->name; });
  module.def("threads", [] { return Machine::from_environment().threads; });
  module.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const MicroKernels* kernels : supported_micro_kernels()) names.push_back(kernels->name);
    return names;
  });
  module.def("in_transform", [] {
    // A marked array counts as a tracer only while a function is being transformed.
    static const mx::array* const marked = [] {
      auto* array = new mx::array(mx::Shape{}, mx::bool_, nullptr, {});
      array->set_tracer(true);
      return array;
    }();
    return marked->is_tracer();
  });
  module.def("is_traced", [](const mx::array& array) { return array.is_tracer(); });
  for (Registration::Define define : Registration::all()) define(module);
}
