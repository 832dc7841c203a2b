// Rows, and the plans of kernel maps.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "binding/rows.h"
#include "kernels/plan.h"
#include "kernels/reductions.h"

namespace lattice::binding {
namespace {

using Integers = std::vector<int32_t>;

const Output kCount{{1}, mx::int32};

std::span<const int32_t> vector_at(Call& call, int index) {
  return {call.input<int32_t>(index), static_cast<size_t>(call.inputs[index].shape[0])};
}

auto bound_unique_rows(const mx::array& rows, const Operand& mask) {
  const Output each = integers(rows.shape(0));
  return launch("UniqueRows", {rows, mask}, {each, each, kCount}, [](Call& call) {
    *call.output<int32_t>(2) = unique_rows(call.machine, all_rows(call, 0), call.input<bool>(1),
                                           call.output<int32_t>(0), call.output<int32_t>(1));
  });
}

auto hash_rows(const mx::array& rows, const Operand& count) {
  return launch("HashRows", {rows, count}, {handle_output()}, [](Call& call) {
    call.set_object(0, RowTable(call.machine, counted_rows(call, 0)));
  })[0];
}

auto lookup_rows(const mx::array& table, const mx::array& rows, const mx::array& queries) {
  return launch("LookupRows", {table, rows, queries}, {integers(queries.shape(0))}, [](Call& call) {
    call.object<RowTable>(0).find_all(call.machine, all_rows(call, 1), all_rows(call, 2),
                                      call.output<int32_t>(0));
  })[0];
}

auto sort_rows(const mx::array& rows, const Operand& count) {
  return launch("SortRows", {rows, count}, {handle_output(), kCount}, [](Call& call) {
    SortedRows sorted(call.machine, counted_rows(call, 0));
    *call.output<int32_t>(1) = static_cast<int32_t>(sorted.distinct);
    call.set_object(0, std::move(sorted));
  });
}

// The sorted rows, the row that each of them was, and the place among them of each row.
auto list_order(const mx::array& rows, const mx::array& sorted) {
  const Output each = integers(rows.shape(0));
  return launch("ListOrder", {rows, sorted}, {{rows.shape(), mx::int32}, each, each},
                [](Call& call) {
    const Rows from = all_rows(call, 0);
    const int32_t* order = call.object<SortedRows>(1).order->data();
    take_rows(call.machine, dense_matrix(from.data, from.count, from.width), order,
              dense_matrix(call.output<int32_t>(0), from.count, from.width));
    std::copy_n(order, from.count, call.output<int32_t>(1));
    int32_t* places = call.output<int32_t>(2);
    for (int32_t place = 0; place < from.count; ++place) places[order[place]] = place;
  });
}

auto bound_coarsen(const mx::array& rows, const Operand& count, Integers stride) {
  const Output each = integers(rows.shape(0));
  return launch("Coarsen", {rows, count}, {{rows.shape(), mx::int32}, each, each, kCount},
                [stride](Call& call) {
    *call.output<int32_t>(3) =
        coarsen(call.machine, counted_rows(call, 0), stride, call.output<int32_t>(0),
                call.output<int32_t>(1), call.output<int32_t>(2));
  });
}

auto bound_group_by(const mx::array& keys, int groups) {
  return launch("GroupBy", {keys}, {integers(groups + 1), integers(keys.shape(0))},
                [=](Call& call) {
    group_by(vector_at(call, 0), groups, call.output<int32_t>(0), call.output<int32_t>(1));
  });
}

// Each side is its rows, their count and their sorted order.
auto search_plan(std::vector<Operand> sides, Integers offsets, Integers stride) {
  return launch("SearchPlan", sides, {handle_output()}, [offsets, stride](Call& call) {
    const Search search{counted_rows(call, 0),
                        call.object<SortedRows>(2),
                        counted_rows(call, 3),
                        call.object<SortedRows>(5),
                        offsets,
                        stride};
    call.set_object(0, plan_from_search(call.machine, search));
  })[0];
}

auto table_plan(const mx::array& table) {
  return launch("TablePlan", {table}, {handle_output()}, [](Call& call) {
    const Rows rows = all_rows(call, 0);
    call.set_object(0, plan_from_table(call.machine, rows.data, rows.count, rows.width));
  })[0];
}

auto parent_plan(const mx::array& parents, const mx::array& taps, int n_out, int volume,
                 bool transposed) {
  return launch("ParentPlan", {parents, taps}, {handle_output()}, [=](Call& call) {
    call.set_object(0, plan_from_parents(call.machine, vector_at(call, 0), call.input<int32_t>(1),
                                         n_out, volume, transposed));
  })[0];
}

auto transpose_plan(const mx::array& plan, int n_out, const Operand& sorted) {
  return launch("TransposePlan", {plan, sorted}, {handle_output()}, [=](Call& call) {
    const SortedRows* order = call.inputs[1].data ? &call.object<SortedRows>(1) : nullptr;
    call.set_object(0, transposed_plan(call.machine, call.object<Plan>(0), n_out, order));
  })[0];
}

auto plan_table(const mx::array& plan, bool reverse_taps, int n_out, int volume) {
  return launch("PlanTable", {plan}, {{{n_out, volume}, mx::int32}}, [=](Call& call) {
    fill_table(call.machine, call.object<Plan>(0), reverse_taps, call.output<int32_t>(0));
  })[0];
}

const Registration registration([](nb::module_& module) {
  module.def("unique_rows", bound_unique_rows);
  module.def("hash_rows", hash_rows);
  module.def("lookup_rows", lookup_rows);
  module.def("sort_rows", sort_rows);
  module.def("list_order", list_order);
  module.def("coarsen", bound_coarsen);
  module.def("group_by", bound_group_by);
  module.def("search_plan", search_plan);
  module.def("table_plan", table_plan);
  module.def("parent_plan", parent_plan);
  module.def("transpose_plan", transpose_plan);
  module.def("plan_table", plan_table);
});

}  // namespace
}  // namespace lattice::binding
