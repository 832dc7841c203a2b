#include "kernels/edges.h"

namespace lattice {
namespace {

template <typename Task>
void for_table_rows(const Machine& machine, const Rows& table, const Task& task) {
  const auto each = [&](int64_t first, int64_t last) {
    for (int64_t row = first; row < last; ++row) task(static_cast<int32_t>(row));
  };
  machine.for_work(16.0 * table.count * table.width).for_ranges(table.count, 4096, each);
}

}  // namespace

void count_entries(const Machine& machine, const Rows& table, int32_t* counts) {
  for_table_rows(machine, table, [&](int32_t row) {
    const auto is_present = [](int32_t value) { return value >= 0; };
    counts[row] = std::count_if(table[row], table[row] + table.width, is_present);
  });
}

void list_entries(const Machine& machine, const Rows& table, const int32_t* offsets, int32_t* rows,
                  int32_t* columns, int32_t* values) {
  for_table_rows(machine, table, [&](int32_t row) {
    const int32_t* entries = table[row];
    // An absent entry is written too and then overwritten, which needs no branch on it.
    for (int32_t at = offsets[row], end = offsets[row + 1], column = 0; at < end; ++column) {
      const int32_t value = entries[column];
      rows[at] = row;
      columns[at] = column;
      values[at] = value;
      at += value >= 0;
    }
  });
}

}  // namespace lattice
