// Products and reductions of features.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding/epilogue.h"
#include "binding/primitive.h"
#include "kernels/products.h"
#include "kernels/reductions.h"

namespace lattice::binding {
namespace {

// A plan's handle, absent where each row links to itself, and whether to reverse its taps.
using MapOperand = std::tuple<Operand, bool>;
// Bits, group size and whether it is transposed; zero bits for a float weight.
using Packing = std::tuple<int, int, bool>;

template <typename Body>
void with_map(Call& call, int index, bool reverse_taps, int64_t rows, const Body& body) {
  if (call.inputs[index].data) return body(KernelMap{call.object<Plan>(index), reverse_taps});
  const Plan identity = identity_plan(call.machine, rows);
  body(KernelMap{identity});
}

// The view's axes are the output channel, the tap and the input position.
WeightView weight_view(const View& view) {
  if (!view.data) return {};
  return {view.data, view.strides[0], view.strides[1], view.strides[2]};
}

auto bound_gather_gemm(const std::vector<mx::array>& parts, const std::array<Operand, 3>& stored,
                       Packing packing, std::array<int, 3> shape, const MapOperand& map, int n_out,
                       const EpilogueOperands& epilogue) {
  enum { kPlan = kEpilogueInputs, kValues, kScales, kBiases, kParts };
  auto inputs = epilogue_inputs(epilogue, {std::get<0>(map), stored[0], stored[1], stored[2]});
  inputs.insert(inputs.end(), parts.begin(), parts.end());
  const Output out{{n_out, shape[0]}, parts[0].dtype(), {kResidual}};
  const Dtype dtype = float_dtype((stored[1] ? stored[1] : stored[0])->dtype());
  return launch("GatherGemm", inputs, {out},
                [=, reverse = std::get<1>(map), steps = EpilogueSteps(epilogue)](Call& call) {
    const auto [bits, group_size, transposed] = packing;
    const Weight weight{shape[0],
                        shape[1],
                        shape[2],
                        dtype,
                        weight_view(call.inputs[kValues]),
                        bits,
                        group_size,
                        weight_view(call.inputs[kScales]),
                        weight_view(call.inputs[kBiases]),
                        transposed};
    std::vector<Matrix> feats;
    for (size_t part = kParts; part < call.inputs.size(); ++part)
      feats.push_back(call.matrix(part));
    FoldedEpilogue folded(call, steps);
    folded.move_center_into_shift();
    with_map(call, kPlan, reverse, n_out, [&](const KernelMap& links) {
      gather_gemm(call.machine, feats, weight, links, folded.destination());
    });
  })[0];
}

auto bound_weight_gradient(const mx::array& feats, const mx::array& cotangent,
                           const MapOperand& map, int volume) {
  const Output out{{cotangent.shape(1), volume, feats.shape(1)}, mx::float32};
  return launch("WeightGradient", {feats, cotangent, std::get<0>(map)}, {out},
                [reverse = std::get<1>(map)](Call& call) {
    with_map(call, 2, reverse, call.inputs[0].shape[0], [&](const KernelMap& links) {
      weight_gradient(call.machine, call.matrix(0), call.matrix(1), links, call.output<float>(0));
    });
  })[0];
}

auto bound_depthwise(const mx::array& feats, const mx::array& weight, const MapOperand& map,
                     int n_out, const Operand& shift) {
  return launch("Depthwise", {feats, weight, std::get<0>(map), shift},
                {{{n_out, feats.shape(1)}, feats.dtype()}},
                [reverse = std::get<1>(map)](Call& call) {
    depthwise(call.machine, call.matrix(0), call.matrix(1), {call.object<Plan>(2), reverse},
              call.input<float>(3), call.output_matrix(0));
  })[0];
}

auto bound_depthwise_weight_gradient(const mx::array& feats, const mx::array& cotangent,
                                     const MapOperand& map, int volume) {
  return launch("DepthwiseWeightGradient", {feats, cotangent, std::get<0>(map)},
                {{{volume, feats.shape(1)}, mx::float32}},
                [reverse = std::get<1>(map)](Call& call) {
    depthwise_weight_gradient(call.machine, call.matrix(0), call.matrix(1),
                              {call.object<Plan>(2), reverse}, call.output<float>(0));
  })[0];
}

// For a kernel whose first three inputs are the offsets, the sources and the weights.
Segments segments_of(Call& call, int count) {
  return {call.input<int32_t>(0), call.input<int32_t>(1), call.input<float>(2), count};
}

auto order_segments(const mx::array& offsets, const mx::array& sources, const Operand& weights,
                    const mx::array& sorted) {
  return launch("OrderSegments", {offsets, sources, weights, sorted}, {handle_output()},
                [count = offsets.shape(0) - 1](Call& call) {
    call.set_object(0, OrderedSegments(call.machine, segments_of(call, count),
                                       call.object<SortedRows>(3).order));
  })[0];
}

// The segments are their three arrays, or else the handle of their ordered copy.
auto bound_segment_reduce(const mx::array& values, const std::array<Operand, 4>& segments,
                          int count, std::string_view name, const Operand& wanted,
                          const Operand& payload) {
  enum { kOrdered = 3, kValues, kWanted, kPayload };
  const Reduction mode = name == "sum"    ? Reduction::sum
                         : name == "mean" ? Reduction::mean
                         : name == "max"  ? Reduction::max
                                          : Reduction::match;
  const Output out{{count, values.shape(1)},
                   mode == Reduction::match ? mx::float32 : values.dtype()};
  return launch("SegmentReduce",
                {segments[0], segments[1], segments[2], segments[3], values, wanted, payload},
                {out}, [mode, count](Call& call) {
    SegmentReduction job{call.matrix(kValues), segments_of(call, count), mode,
                         call.matrix(kWanted), call.matrix(kPayload),    call.output_matrix(0)};
    if (call.inputs[kOrdered].data) {
      const auto& ordered = call.object<OrderedSegments>(kOrdered);
      job.segments = ordered.view();
      job.rows = ordered.order->data();
    }
    segment_reduce(call.machine, job);
  })[0];
}

RowSet every_row(const Call& call, int index) { return {call.inputs[index].shape[0]}; }

auto bound_channel_affine(const mx::array& values, const EpilogueOperands& epilogue) {
  enum { kValues = kEpilogueInputs };
  return launch("ChannelAffine", epilogue_inputs(epilogue, {values}),
                {{values.shape(), values.dtype(), {kValues, kResidual}}},
                [steps = EpilogueSteps(epilogue)](Call& call) {
    const FoldedEpilogue folded(call, steps);
    channel_affine(call.machine, every_row(call, kValues), call.matrix(kValues), folded.center(),
                   folded.destination());
  })[0];
}

auto bound_channel_moments(const mx::array& values) {
  const Output each{{values.shape(1)}, mx::float32};
  return launch("ChannelMoments", {values}, {each, each}, [](Call& call) {
    channel_moments(call.machine, every_row(call, 0), call.matrix(0), call.output<float>(0),
                    call.output<float>(1));
  });
}

// The inputs are the first members of ChannelTerms, in order.
using TermOperands = std::array<Operand, 8>;
ChannelTerms terms_of(Call& call) {
  return {call.matrix(0),       call.matrix(1),       call.matrix(2),       call.input<float>(3),
          call.input<float>(4), call.input<float>(5), call.input<float>(6), call.matrix(7)};
}

auto bound_channel_sums(const TermOperands& terms) {
  const Output each{{terms[0]->shape(1)}, mx::float32};
  return launch("ChannelSums", {terms.begin(), terms.end()}, {each, each}, [](Call& call) {
    channel_sums(call.machine, every_row(call, 0), terms_of(call), call.output<float>(0),
                 call.output<float>(1));
  });
}

auto bound_channel_combine(const TermOperands& terms) {
  return launch("ChannelCombine", {terms.begin(), terms.end()},
                {{terms[0]->shape(), terms[0]->dtype()}}, [](Call& call) {
    channel_combine(call.machine, every_row(call, 0), terms_of(call), call.output_matrix(0));
  })[0];
}

// The epilogue is the norm's own. If it ends in a ReLU, the kernel works out the gate.
auto bound_batch_norm_gradient(const mx::array& cotangent, const mx::array& values,
                               const EpilogueOperands& epilogue) {
  enum { kCotangent = kEpilogueInputs, kValues };
  const Output rows{values.shape(), values.dtype()}, each{{values.shape(1)}, mx::float32};
  return launch("BatchNormGradient", epilogue_inputs(epilogue, {cotangent, values}),
                {rows, each, each}, [steps = EpilogueSteps(epilogue)](Call& call) {
    const FoldedEpilogue folded(call, steps);
    ChannelTerms terms{
        call.matrix(kCotangent), {}, call.matrix(kValues), folded.center(), folded.scale()};
    const std::vector<float> zeros(terms.values.columns);
    if (steps.activation == Activation::relu) {
      terms.gate_shift = folded.shift() ? folded.shift() : zeros.data();
    }
    batch_norm_gradient(call.machine, terms, call.input<float>(kVariance), steps.eps,
                        {call.output_matrix(0), call.output<float>(1), call.output<float>(2)});
  });
}

const Registration registration([](nb::module_& module) {
  module.def("gather_gemm", bound_gather_gemm);
  module.def("weight_gradient", bound_weight_gradient);
  module.def("depthwise", bound_depthwise);
  module.def("depthwise_weight_gradient", bound_depthwise_weight_gradient);
  module.def("order_segments", order_segments);
  module.def("segment_reduce", bound_segment_reduce);
  module.def("channel_affine", bound_channel_affine);
  module.def("channel_moments", bound_channel_moments);
  module.def("channel_sums", bound_channel_sums);
  module.def("channel_combine", bound_channel_combine);
  module.def("batch_norm_gradient", bound_batch_norm_gradient);
});

}  // namespace
}  // namespace lattice::binding
