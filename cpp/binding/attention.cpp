// Attention within groups of rows, and its gradient.
#include "kernels/attention.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "binding/primitive.h"

namespace lattice::binding {
namespace {

// The operands. Only the gradient has the last three.
enum {
  kQueries,
  kKeys,
  kValues,
  kQueryOffsets,
  kQueryRows,
  kKeyOffsets,
  kKeyRows,
  kTable,
  kCells,
  kSeed,
  kOut,
  kLogTotals,
  kCotangent
};

Attention job_of(Call& call, int heads, float scale, float dropout) {
  Scoring scoring{heads, scale, call.input<float>(kTable), call.input<int32_t>(kCells)};
  if (scoring.table) {
    scoring.axes = call.inputs[kCells].shape[1];
    scoring.reach = call.inputs[kTable].shape[0] / scoring.axes / 2;
  }
  if (dropout) scoring.dropout = dropout, scoring.seed = *call.input<uint32_t>(kSeed);
  const auto groups = [&](int offsets, int rows) {
    return Segments{call.input<int32_t>(offsets), call.input<int32_t>(rows), nullptr,
                    call.inputs[offsets].shape[0] - 1};
  };
  return {call.matrix(kQueries),         call.matrix(kKeys),
          call.matrix(kValues),          groups(kQueryOffsets, kQueryRows),
          groups(kKeyOffsets, kKeyRows), scoring};
}

auto attention(const std::vector<Operand>& operands, int heads, float scale, float dropout) {
  const mx::array& values = *operands[kValues];
  const int rows = operands[kQueries]->shape(0);
  const Output out{{rows, values.shape(1)}, values.dtype()}, log_totals{{rows, heads}, mx::float32};
  return launch("Attention", operands, {out, log_totals}, [=](Call& call) {
    attend(call.machine, job_of(call, heads, scale, dropout), call.output_matrix(0),
           call.output<float>(1));
  });
}

auto attention_gradient(const std::vector<Operand>& operands, int heads, float scale,
                        float dropout) {
  const mx::array& queries = *operands[kQueries];
  const int entries = operands[kKeyRows]->shape(0);
  std::vector<Output> outputs{{queries.shape(), queries.dtype()},
                              {{entries, queries.shape(1)}, queries.dtype()},
                              {{entries, operands[kValues]->shape(1)}, queries.dtype()}};
  if (operands[kTable]) outputs.push_back({operands[kTable]->shape(), mx::float32});
  return launch("AttentionGradient", operands, outputs, [=](Call& call) {
    const Attention job = job_of(call, heads, scale, dropout);
    attend_gradient(call.machine, job, call.matrix(kOut), call.input<float>(kLogTotals),
                    call.matrix(kCotangent),
                    {call.output_matrix(0), call.output_matrix(1), call.output_matrix(2),
                     job.scoring.table ? call.output<float>(3) : nullptr});
  });
}

const Registration registration([](nb::module_& module) {
  module.def("attention", attention);
  module.def("attention_gradient", attention_gradient);
});

}  // namespace
}  // namespace lattice::binding
