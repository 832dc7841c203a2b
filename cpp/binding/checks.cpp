// A check whose values are not known until the graph is evaluated.
#include <nanobind/stl/string.h>

#include <stdexcept>

#include "binding/primitive.h"

namespace lattice::binding {
namespace {

// An int32 zero. Evaluating it fails with the message if the bool scalar is true.
mx::array fail_if(const mx::array& is_wrong, std::string message) {
  const auto check = [message](Call& call) {
    *call.output<int32_t>(0) = 0;
    if (*call.input<bool>(0)) throw std::invalid_argument(message);
  };
  return launch("fail_if", {is_wrong}, {{{}, mx::int32}}, check, Timing::awaited)[0];
}

const Registration registration([](nb::module_& module) { module.def("fail_if", fail_if); });

}  // namespace
}  // namespace lattice::binding
