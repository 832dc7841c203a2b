// mlx_lattice.backend.cpu._native. Its functions trust their callers to have checked shapes and
// index ranges.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "binding/primitive.h"
#include "binding/spares.h"
#include "mlx/primitives.h"

using namespace lattice;
using namespace lattice::binding;

// Whether this is, or is a view or a cast of, an argument of mx.grad. MLX marks those with a traced
// copy, whereas the arguments of mx.compile and mx.vmap have no data.
static bool is_differentiated(const mx::array& array) {
  const mx::array* node = &array;
  for (int depth = 0; depth < 8 && node->is_tracer(); ++depth) {
    if (!node->has_primitive()) return node->data_shared_ptr() != nullptr;
    if (std::string_view(node->primitive().name()) == "Copy") return true;
    if (node->inputs().size() != 1) break;
    node = &node->inputs()[0];
  }
  return false;
}

// Finds an argument of mx.grad that some arrays depend on by no path through the known inputs.
class CaptureSearch {
 public:
  explicit CaptureSearch(const std::vector<mx::array>& inputs) {
    for (const mx::array& input : inputs) follows_input_[input.id()] = true;
  }

  // Whether the array is computed from an input.
  bool visit(const mx::array& array) {
    if (auto seen = follows_input_.find(array.id()); seen != follows_input_.end()) {
      return seen->second;
    }
    if (!array.is_tracer() || !mx::issubdtype(array.dtype(), mx::inexact)) return false;
    if (!array.has_primitive()) {
      found |= is_differentiated(array);
      return false;
    }
    const std::string_view name = array.primitive().name();
    if (name == "StopGradient") return false;
    bool follows = false;
    for (const mx::array& input : array.inputs()) follows |= visit(input);
    found |= name == "Copy" && !follows;
    return follows_input_[array.id()] = follows;
  }

  bool found = false;

 private:
  std::unordered_map<std::uintptr_t, bool> follows_input_;
};

// An inner mx.grad or mx.jvp unmarks all that its result depends on, even what an outer transform
// is tracing. This finds the unmarked arrays that descend from the argument of some transform.
class LostMarkSearch {
 public:
  LostMarkSearch() {
    std::erase_if(arguments_, [](const auto& entry) { return entry.second.expired(); });
  }

  bool visit(const mx::array& array) {
    if (auto seen = follows_.find(array.id()); seen != follows_.end()) return seen->second;
    bool follows = is_argument(array);
    for (const mx::array& input : array.inputs()) follows |= visit(input);
    if (follows && !array.is_tracer()) {
      for (const mx::array& output : array.outputs()) found.push_back(output);
    }
    return follows_[array.id()] = follows || array.is_tracer();
  }

  std::vector<mx::array> found;

 private:
  // An argument that had been evaluated looks like a constant once it is unmarked, so it is known
  // only if an earlier search met it.
  static bool is_argument(const mx::array& array) {
    if (array.has_primitive()) return std::string_view(array.primitive().name()) == "Copy";
    if (array.status() == mx::array::Status::unscheduled) return true;
    if (array.is_tracer() && !in_gradient_rule()) arguments_[array.id()] = array.data_shared_ptr();
    const auto known = arguments_.find(array.id());
    return known != arguments_.end() && known->second.lock() == array.data_shared_ptr();
  }

  // Meanwhile MLX calls every array a tracer.
  static bool in_gradient_rule() {
    static const auto* const unmarked = new mx::array(mx::Shape{}, mx::bool_, nullptr, {});
    return unmarked->is_tracer();
  }

  using Arguments = std::unordered_map<std::uintptr_t, std::weak_ptr<const void>>;
  static inline thread_local Arguments arguments_;
  std::unordered_map<std::uintptr_t, bool> follows_;
};

NB_MODULE(_native, module) {
  module.attr("mlx_version") = LATTICE_MLX_VERSION;
  module.def("isa", [] { return Machine::from_environment().simd->name; });
  module.def("threads", [] { return Machine::from_environment().threads; });
  module.def("spare_bytes", spare_bytes);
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
  module.def("identity_of", [](const mx::array& array) { return array.id(); });
  module.def("is_tracer", [](const mx::array& array) { return array.is_tracer(); });
  module.def("unmarked_tracers", [](const std::vector<mx::array>& arrays) {
    LostMarkSearch search;
    for (const mx::array& array : arrays) search.visit(array);
    return search.found;
  });
  module.def("mark_tracers", [](std::vector<mx::array> arrays, bool is_tracer) {
    for (mx::array& array : arrays) array.set_tracer(is_tracer);
  });
  module.def("terms_of_sum", [](const mx::array& array) {
    const bool is_sum = array.status() == mx::array::Status::unscheduled && array.has_primitive() &&
                        std::string_view(array.primitive().name()) == "Add";
    return is_sum ? array.inputs() : std::vector<mx::array>{};
  });
  module.def("is_differentiated", is_differentiated);
  module.def("has_captured_argument",
             [](const std::vector<mx::array>& outputs, const std::vector<mx::array>& inputs) {
    CaptureSearch search(inputs);
    for (const mx::array& output : outputs) search.visit(output);
    return search.found;
  });
  for (Registration::Define define : Registration::all()) define(module);
}
