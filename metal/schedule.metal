// Orders output rows so that each slab of them has few taps between them, and records those taps.
#include "common.h"
#include "fragments.h"

// One thread per row. `bits` gives each tap its bit of the row's mask; past 32 taps, they share.
// Masks that are adjacent in a Gray code differ in one bit, so the key is the mask's rank in one.
KERNEL(rank_masks, inputs(table, bits), sizes(first_row, volume), outputs(ranks)) {
  const int row = thread_position_in_grid.x;
  const device int* links = table + offset_of(first_row + row, volume, 0);
  uint rank = 0;
  for (int tap = 0; tap < volume; ++tap) rank |= links[tap] < 0 ? 0u : 1u << bits[tap];
  UNROLL for (int shift = 1; shift < 32; shift *= 2) rank ^= rank >> shift;
  ranks[row] = rank;
}

// One SIMD group per slab and word of 32 taps, with a lane for each tap.
KERNEL(
    mask_slabs, inputs(table, order), sizes(first_row, n_rows, volume, n_words), outputs(masks)) {
  const int lane = thread_index_in_simdgroup;
  const int item = threadgroup_position_in_grid.x * 4 + simdgroup_index_in_threadgroup;
  const int slab = item / n_words, tap = (item - slab * n_words) * 32 + lane;
  const int end = tap < volume ? min(n_rows, (slab + 1) * kSlab) : 0;
  bool present = false;
  for (int position = slab * kSlab; position < end; ++position) {
    present |= table[offset_of(first_row + int(order[position]), volume, tap)] >= 0;
  }
  const uint mask = simd_sum(present ? 1u << lane : 0u);
  if (lane == 0) masks[item] = mask;
}
