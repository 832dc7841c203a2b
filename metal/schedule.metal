// Sorts output rows by the taps that they have, and lists their links as the products read them.
#include "common.h"
#include "schedule.h"

// One thread per row, and per place that fills up the last window. `bits` gives each tap its bit of
// the row's mask; past 32 taps, they share. Masks that are adjacent in a Gray code differ in one
// bit, so the key is the mask's rank in one.
KERNEL(rank_masks, inputs(table, bits), sizes(first_row, n_rows, volume), outputs(ranks)) {
  const int row = thread_position_in_grid.x;
  uint rank = 0;
  for (int tap = 0; row < n_rows && tap < volume; ++tap) {
    rank |= table[offset_of(first_row + row, volume, tap)] < 0 ? 0u : 1u << bits[tap];
  }
  UNROLL for (int shift = 1; shift < 32; shift *= 2) rank ^= rank >> shift;
  ranks[row] = row < n_rows ? rank : ~0u;
}

// The rows of one launch, sorted. Each window of them may be sorted alone, and then counts from its
// own start. `window_mask` has the bits of a position that lie within a window.
struct SortedRows {
  const device int* table;
  const device uint* sorted;
  int first_row, n_rows, volume, window_mask;
};

METAL_FUNC int row_at(SortedRows rows, int position) {
  return position < rows.n_rows ? (position & ~rows.window_mask) + int(rows.sorted[position]) : -1;
}

METAL_FUNC int source_at(SortedRows rows, int position, int tap) {
  const int row = row_at(rows, position);
  if (row < 0 || tap >= rows.volume) return -1;
  return rows.table[offset_of(rows.first_row + row, rows.volume, tap)];
}

// One SIMD group per slab, with a lane for each tap. A slab's mask has a bit for each of its taps.
KERNEL(
    mask_slabs, inputs(table, sorted), sizes(first_row, n_rows, volume, window_mask),
    outputs(order, masks)) {
  const int lane = thread_index_in_simdgroup, slab = thread_position_in_grid.y;
  const SortedRows rows = {table, sorted, first_row, n_rows, volume, window_mask};
  if (lane < kSlab) order[slab * kSlab + lane] = row_at(rows, slab * kSlab + lane);
  const int n_words = (volume + 31) >> 5;
  for (int word = 0; word < n_words; ++word) {
    bool present = false;
    for (int i = 0; i < kSlab; ++i) {
      present |= source_at(rows, slab * kSlab + i, 32 * word + lane) >= 0;
    }
    const uint mask = simd_sum(present ? 1u << lane : 0u);
    if (lane == 0) masks[offset_of(slab, n_words, word)] = mask;
  }
}

// One SIMD group per pack of `n_slots` rows, with a lane for each tap. A tap's links come first,
// and then some to a slot past the last. They are dealt out in eights, so that those which one lane
// of packed_gemm reads lie together. The jobs are the taps that have links, followed by zeros.
KERNEL(
    pack_links, inputs(table, sorted), sizes(first_row, n_rows, volume, window_mask, n_slots),
    outputs(order, jobs, links)) {
  const int lane = thread_index_in_simdgroup, pack = thread_position_in_grid.y;
  const SortedRows rows = {table, sorted, first_row, n_rows, volume, window_mask};
  const int first = pack * n_slots, n_groups = n_slots / 8;
  for (int at = first + lane; at < first + n_slots; at += 32) order[at] = row_at(rows, at);
  device int* own_jobs = jobs + offset_of(pack, volume + 2, 0);
  int n_jobs = 0;
  for (int start = 0; start < volume; start += 32) {
    const int tap = start + lane;
    device uint* own_links = links + offset_of(pack, volume * n_slots, tap * n_slots);
    int count = 0;
    for (int slot = 0; slot < n_slots; ++slot) {
      const int source = source_at(rows, first + slot, tap);
      if (source < 0) continue;
      own_links[(count & 7) * n_groups + (count >> 3)] = uint(source) << kSlotBits | uint(slot);
      ++count;
    }
    for (int i = count; tap < volume && i < n_slots; ++i) {
      own_links[(i & 7) * n_groups + (i >> 3)] = uint(n_slots);
    }
    const int number = n_jobs + simd_prefix_exclusive_sum(int(count > 0));
    if (count > 0) own_jobs[number] = tap << kSlotBits | count;
    n_jobs += simd_sum(int(count > 0));
  }
  for (int number = n_jobs + lane; number < volume + 2; number += 32) own_jobs[number] = 0;
}

// One thread per tap and run of rows.
KERNEL(count_links, inputs(table), sizes(n_rows, volume, n_listed, run), outputs(counts)) {
  const int tap = thread_position_in_grid.x, number = thread_position_in_grid.y;
  int count = 0;
  for (int row = number * run; row < min(n_rows, number * run + run); ++row) {
    count += int(table[offset_of(row, volume, tap)] >= 0);
  }
  counts[offset_of(number, n_listed, tap)] = count;
}

// The same threads. Writes each tap's links in the order of their targets. `ends` sums the counts.
KERNEL(
    list_links, inputs(table, ends), sizes(n_rows, volume, n_listed, run, capacity),
    outputs(targets, sources)) {
  const int tap = thread_position_in_grid.x, number = thread_position_in_grid.y;
  size_t at = offset_of(tap, capacity, number > 0 ? ends[offset_of(number - 1, n_listed, tap)] : 0);
  for (int row = number * run; row < min(n_rows, number * run + run); ++row) {
    const int source = table[offset_of(row, volume, tap)];
    if (source < 0) continue;
    targets[at] = row;
    sources[at++] = source;
  }
}
