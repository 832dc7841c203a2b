// The entries of a table that are not -1, in CSR form. One SIMD group per row, so that adjacent
// lanes read adjacent entries.
#include "common.h"

KERNEL(count_entries, inputs(table), sizes(width), outputs(counts)) {
  const int lane = thread_position_in_grid.x, row = thread_position_in_grid.y;
  int count = 0;
  for (int column = lane; column < width; column += 32) {
    count += int(table[offset_of(row, width, column)] >= 0);
  }
  const int total = simd_sum(count);
  if (lane == 0) counts[row] = total;
}

KERNEL(
    list_entries, inputs(table, offsets), sizes(width, capacity), outputs(rows, columns, values)) {
  const int lane = thread_position_in_grid.x, row = thread_position_in_grid.y;
  int next = offsets[row];
  for (int start = 0; start < width; start += 32) {
    const int column = start + lane;
    const int value = column < width ? table[offset_of(row, width, column)] : -1;
    const int place = next + simd_prefix_exclusive_sum(int(value >= 0));
    next += simd_sum(int(value >= 0));
    if (value >= 0 && place < capacity) {
      rows[place] = row;
      columns[place] = column;
      values[place] = value;
    }
  }
}
