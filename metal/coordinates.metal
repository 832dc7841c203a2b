// Hashing, unique, lookup and neighbour tables, for int32 rows of WIDTH columns.
//
// The hash table has linear probing and is at most half full. A slot holds a row number, or -1, and
// keys are compared in the rows themselves, so a 32-bit exchange serves any width. Rows that
// all collide would take quadratic time, so the hash has a seed, which no file can know.
#include "common.h"

template <int WIDTH>
METAL_FUNC void load_key(thread int* key, const device int* rows, int row) {
  UNROLL for (int axis = 0; axis < WIDTH; ++axis) key[axis] = rows[offset_of(row, WIDTH, 0) + axis];
}

template <int WIDTH>
METAL_FUNC bool row_equals(const device int* rows, int row, const thread int* key) {
  int difference = 0;
  UNROLL for (int axis = 0; axis < WIDTH; ++axis) {
    difference |= rows[offset_of(row, WIDTH, 0) + axis] ^ key[axis];
  }
  return difference == 0;
}

template <int WIDTH>
METAL_FUNC uint hash_of(const thread int* key, int seed) {
  uint state = uint(seed);
  UNROLL for (int axis = 0; axis < WIDTH; ++axis) {
    state = (state ^ uint(key[axis])) * 0x9e3779b1u;
    state ^= state >> 15;
  }
  state *= 0x85ebca6bu;
  return state ^ (state >> 16);
}

template <int WIDTH>
METAL_FUNC int find_row(
    const device int* slots, int last_slot, int seed, const device int* rows,
    const thread int* key) {
  const uint start = hash_of<WIDTH>(key, seed);
  for (uint probe = 0; probe <= uint(last_slot); ++probe) {
    const int row = slots[(start + probe) & uint(last_slot)];
    if (row < 0 || row_equals<WIDTH>(rows, row, key)) return row;
  }
  return -1;
}

// One thread per row. Equal rows leave the lowest number, whichever arrives first.
KERNEL(hash_insert, inputs(rows, mask), sizes(masked, last_slot, seed), atomic_outputs(slots)) {
  const int row = thread_position_in_grid.x;
  if (masked && !mask[row]) return;
  int key[WIDTH];
  load_key<WIDTH>(key, rows, row);
  const uint start = hash_of<WIDTH>(key, seed);
  for (uint probe = 0; probe <= uint(last_slot);) {
    const uint slot = (start + probe) & uint(last_slot);
    int held = -1;
    if (atomic_compare_exchange_weak_explicit(
            &slots[slot], &held, row, memory_order_relaxed, memory_order_relaxed)) {
      return;
    }
    // A weak exchange can fail on an empty slot, which must then be tried again.
    if (held < 0) continue;
    if (row_equals<WIDTH>(rows, held, key)) {
      if (row < held) atomic_fetch_min_explicit(&slots[slot], row, memory_order_relaxed);
      return;
    }
    ++probe;
  }
}

// One thread per query.
KERNEL(hash_find, inputs(slots, rows, queries), sizes(last_slot, seed), outputs(found)) {
  const int query = thread_position_in_grid.x;
  int key[WIDTH];
  load_key<WIDTH>(key, queries, query);
  found[query] = find_row<WIDTH>(slots, last_slot, seed, rows, key);
}

// One thread per row: the first row equal to it, and whether that is itself.
KERNEL(
    find_firsts, inputs(slots, rows, mask), sizes(masked, last_slot, seed),
    outputs(firsts, is_first)) {
  const int row = thread_position_in_grid.x;
  int key[WIDTH];
  load_key<WIDTH>(key, rows, row);
  const int first =
      masked && !mask[row] ? -1 : find_row<WIDTH>(slots, last_slot, seed, rows, key);
  firsts[row] = first;
  is_first[row] = int(first == row);
}

// One thread per row. `seen` counts the distinct rows up to each.
KERNEL(number_rows, inputs(firsts, seen), sizes(n_rows), outputs(first_rows, inverse, count)) {
  const int row = thread_position_in_grid.x;
  const int first = firsts[row], total = seen[n_rows - 1];
  inverse[row] = first < 0 ? -1 : seen[first] - 1;
  if (first == row) first_rows[seen[row] - 1] = row;
  if (row >= total) first_rows[row] = 0;
  if (row == 0) count[0] = total;
}

// One thread per row: floor(row / stride), and the row's place in that cell.
KERNEL(divide_rows, inputs(rows, stride), sizes(width), outputs(cells, taps)) {
  const int row = thread_position_in_grid.x;
  int tap = 0;
  for (int axis = 0; axis < width; ++axis) {
    const size_t at = offset_of(row, width, axis);
    const int value = rows[at], step = stride[axis];
    // Metal leaves the remainder of a negative number undefined.
    const int cell = value < 0 ? ~(~value / step) : value / step;
    cells[at] = cell;
    tap = tap * step + int(uint(value) - uint(cell) * uint(step));
  }
  taps[row] = tap;
}

// One thread per tap and target row; `stride` and `offsets` have a batch column. A mirrored table
// is searched as far as its middle tap, and each link found is also written from its other end.
KERNEL(
    search_neighbors, inputs(slots, sources, targets, mask, stride, offsets),
    sizes(masked, last_slot, seed, volume, mirrored), atomic_outputs(table)) {
  const int tap = thread_position_in_grid.x, target = thread_position_in_grid.y;
  if (masked && !mask[target]) return;
  int key[WIDTH];
  load_key<WIDTH>(key, targets, target);
  bool fits = true;
  UNROLL for (int axis = 0; axis < WIDTH; ++axis) {
    const long cell = long(key[axis]) * stride[axis] + offsets[offset_of(tap, WIDTH, axis)];
    key[axis] = int(cell);
    fits = fits && long(key[axis]) == cell;
  }
  const int source = fits ? find_row<WIDTH>(slots, last_slot, seed, sources, key) : -1;
  if (source < 0) return;
  atomic_store_explicit(&table[offset_of(target, volume, tap)], source, memory_order_relaxed);
  const int opposite = volume - 1 - tap;
  if (mirrored && opposite != tap) {
    atomic_fetch_max_explicit(
        &table[offset_of(source, volume, opposite)], target, memory_order_relaxed);
  }
}

// One thread per link and row. Writes each row's number into the table of the rows that it names.
// Without `taps`, a link's tap is its column.
KERNEL(invert_links, inputs(links, taps), sizes(width, has_taps, volume), atomic_outputs(table)) {
  const int column = thread_position_in_grid.x, row = thread_position_in_grid.y;
  const int other = links[offset_of(row, width, column)];
  if (other < 0) return;
  const int tap = has_taps ? taps[row] : column;
  atomic_fetch_max_explicit(&table[offset_of(other, volume, tap)], row, memory_order_relaxed);
}

// One thread per tap and row: the table in which each row reads its one parent.
KERNEL(spread_parents, inputs(parents, taps), sizes(volume), outputs(table)) {
  const int tap = thread_position_in_grid.x, row = thread_position_in_grid.y;
  table[offset_of(row, volume, tap)] = taps[row] == tap ? parents[row] : -1;
}

// One thread per entry or offset, whichever are more. `order` sorts the keys as unsigned numbers,
// which puts the negative ones last.
KERNEL(group_sorted, inputs(keys, order), sizes(n_keys, n_groups), outputs(offsets, positions)) {
  const int index = thread_position_in_grid.x;
  if (index < n_keys)
    positions[index] = keys[order[index]] < uint(n_groups) ? int(order[index]) : -1;
  if (index > n_groups) return;
  int low = 0, high = n_keys;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (keys[order[middle]] < uint(index)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  offsets[index] = low;
}
