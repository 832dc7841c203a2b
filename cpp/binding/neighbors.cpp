// Lists of edges: from a neighbour table, or by a search for the nearest rows.
#include "kernels/neighbors.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "binding/rows.h"
#include "kernels/edges.h"

namespace lattice::binding {
namespace {

// A squared distance, as its high and low 64 bits.
using Halves = std::pair<uint64_t, uint64_t>;

Distance joined(Halves halves) { return Distance{halves.first} << 64 | halves.second; }

// Zero each output past the last of the offsets at input `index`.
void clear_padding(Call& call, int index) {
  const int32_t used = call.input<int32_t>(index)[call.inputs[index].shape[0] - 1];
  for (const View& output : call.outputs) {
    std::fill(output.data + 4 * int64_t{used}, output.data + 4 * int64_t{output.shape[0]}, 0);
  }
}

auto bound_count_entries(const mx::array& table) {
  return launch("CountEntries", {table}, {integers(table.shape(0))}, [](Call& call) {
    count_entries(call.machine, all_rows(call, 0), call.output<int32_t>(0));
  })[0];
}

auto bound_list_entries(const mx::array& table, const mx::array& offsets, int capacity) {
  const Output each = integers(capacity);
  return launch("ListEntries", {table, offsets}, {each, each, each}, [](Call& call) {
    list_entries(call.machine, all_rows(call, 0), call.input<int32_t>(1), call.output<int32_t>(0),
                 call.output<int32_t>(1), call.output<int32_t>(2));
    clear_padding(call, 1);
  });
}

auto neighbor_tree(const mx::array& rows, const Operand& count) {
  return launch("NeighborTree", {rows, count}, {handle_output()}, [](Call& call) {
    call.set_object(0, NeighborTree(call.machine, counted_rows(call, 0)));
  })[0];
}

auto count_neighbors(const mx::array& tree, const mx::array& queries, const Operand& count,
                     Halves reach, int limit) {
  const Output each = integers(queries.shape(0));
  return launch("CountNeighbors", {tree, queries, count}, {each}, [=](Call& call) {
    call.object<NeighborTree>(0).count(call.machine, counted_rows(call, 1), joined(reach), limit,
                                       call.output<int32_t>(0));
  })[0];
}

auto nearest_neighbors(const mx::array& tree, const mx::array& queries, const Operand& count,
                       Halves reach, const mx::array& offsets, int capacity) {
  const Output each = integers(capacity);
  return launch("NearestNeighbors", {tree, queries, count, offsets},
                {each, each, each, {{capacity}, mx::float32}}, [=](Call& call) {
    const NeighborList list{call.output<int32_t>(0), call.output<int32_t>(1),
                            call.output<int32_t>(2), call.output<float>(3)};
    call.object<NeighborTree>(0).nearest(call.machine, counted_rows(call, 1), joined(reach),
                                         call.input<int32_t>(3), list);
    clear_padding(call, 3);
  });
}

const Registration registration([](nb::module_& module) {
  module.def("count_entries", bound_count_entries);
  module.def("list_entries", bound_list_entries);
  module.def("neighbor_tree", neighbor_tree);
  module.def("count_neighbors", count_neighbors);
  module.def("nearest_neighbors", nearest_neighbors);
});

}  // namespace
}  // namespace lattice::binding
