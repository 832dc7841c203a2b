// Quicker equals of compositions that MLX runs slowly on the CPU. Given a cotangent, each returns
// its operands' gradients in place of its result.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/primitive.h"
#include "kernels/reductions.h"

namespace lattice::binding {
namespace {

enum { kValues, kCotangent, kScale, kShift, kOffsets, kSources };

std::vector<Output> norm_outputs(const mx::array& values, const Operand& cotangent) {
  if (!cotangent) return {{values.shape(), values.dtype(), {kValues}}};
  const Output each{{values.shape(1)}, mx::float32};
  return {{values.shape(), values.dtype()}, each, each};
}

NormGradients gradients_of(const Call& call) {
  return {call.output_matrix(0), call.output<float>(1), call.output<float>(2)};
}

auto row_norm(const Operand& cotangent, const mx::array& values, const Operand& scale,
              const Operand& shift, float eps, bool centered) {
  return launch("RowNorm", {values, cotangent, scale, shift}, norm_outputs(values, cotangent),
                [=](Call& call) {
    const RowNorm norm{call.matrix(kValues), call.input<float>(kScale), call.input<float>(kShift),
                       eps, centered};
    const Matrix given = call.matrix(kCotangent);
    if (given) normalize_rows_gradient(call.machine, norm, given, gradients_of(call));
    else normalize_rows(call.machine, norm, call.output_matrix(0));
  });
}

auto group_norm(const Operand& cotangent, const mx::array& values, const Operand& scale,
                const Operand& shift, float eps, int groups, const mx::array& offsets,
                const mx::array& sources) {
  return launch("GroupNorm", {values, cotangent, scale, shift, offsets, sources},
                norm_outputs(values, cotangent), [=, count = offsets.shape(0) - 1](Call& call) {
    const Segments items{call.input<int32_t>(kOffsets), call.input<int32_t>(kSources), nullptr,
                         count};
    const GroupNorm norm{call.matrix(kValues),
                         call.input<float>(kScale),
                         call.input<float>(kShift),
                         eps,
                         groups,
                         items};
    const Matrix given = call.matrix(kCotangent);
    if (given) normalize_groups_gradient(call.machine, norm, given, gradients_of(call));
    else normalize_groups(call.machine, norm, call.output_matrix(0));
  });
}

auto curve(const Operand& cotangent, const mx::array& values, std::string_view name,
           float parameter) {
  const Curve kind = name == "sigmoid"     ? Curve::sigmoid
                     : name == "gated"     ? Curve::gated
                     : name == "gelu"      ? Curve::gelu
                     : name == "gelu_tanh" ? Curve::gelu_tanh
                                           : Curve::leaky_relu;
  return launch("Curve", {values, cotangent}, {{values.shape(), values.dtype(), {kValues}}},
                [=](Call& call) {
    apply_curve(call.machine, {kind, parameter, call.matrix(kValues), call.matrix(kCotangent),
                               call.output_matrix(0)});
  });
}

// The targets are (N, C) shares, or (N, 1) labels, which have no gradient.
auto bound_cross_entropy(const Operand& cotangent, const mx::array& logits,
                         const mx::array& targets) {
  constexpr int kTargets = 2;
  const bool has_labels = targets.dtype() == mx::int32;
  std::vector<Output> outputs{{{logits.shape(0), 1}, mx::float32}};
  if (cotangent) outputs = {{logits.shape(), logits.dtype()}};
  if (cotangent && !has_labels) outputs.push_back({logits.shape(), mx::float32});
  return launch("CrossEntropy", {logits, cotangent, targets}, outputs, [=](Call& call) {
    LossTerms terms{};
    terms.logits = call.matrix(kValues);
    if (has_labels) terms.labels = call.input<int32_t>(kTargets);
    else terms.shares = call.matrix(kTargets);
    terms.cotangent = call.input<float>(kCotangent);
    if (terms.cotangent) terms.of_logits = call.output_matrix(0);
    else terms.losses = call.output<float>(0);
    if (call.outputs.size() > 1) terms.of_shares = call.output_matrix(1);
    cross_entropy(call.machine, terms);
  });
}

auto bound_take_rows(const mx::array& values, const mx::array& rows) {
  return launch("TakeRows", {values, rows}, {{{rows.shape(0), values.shape(1)}, values.dtype()}},
                [](Call& call) {
    take_rows(call.machine, call.matrix(0), call.input<int32_t>(1), call.output_matrix(0));
  });
}

auto bound_concatenate(const std::vector<mx::array>& parts) {
  int columns = 0;
  for (const mx::array& part : parts) columns += part.shape(1);
  const Output out{{parts[0].shape(0), columns}, parts[0].dtype()};
  return launch("ConcatenateRows", {parts.begin(), parts.end()}, {out}, [](Call& call) {
    std::vector<Matrix> sides;
    for (size_t part = 0; part < call.inputs.size(); ++part) sides.push_back(call.matrix(part));
    concatenate(call.machine, sides, call.output_matrix(0));
  });
}

const Registration registration([](nb::module_& module) {
  module.def("row_norm", row_norm);
  module.def("group_norm", group_norm);
  module.def("curve", curve);
  module.def("cross_entropy", bound_cross_entropy);
  module.def("take_rows", bound_take_rows);
  module.def("concatenate", bound_concatenate);
});

}  // namespace
}  // namespace lattice::binding
