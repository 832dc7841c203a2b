// Depthwise convolution and its weight gradient. If `flipped`, the table's taps run backwards.
#include "common.h"

// One thread per quad and row.
KERNEL(
    depthwise, inputs(feats, weight, table, shift),
    sizes(first_row, channels, volume, flipped, shifted), outputs(out)) {
  const int channel = 4 * thread_position_in_grid.x, row = thread_position_in_grid.y;
  const device int* links = table + offset_of(first_row + row, volume, 0);
  float4 total = float4(0.0f);
  for (int tap = 0; tap < volume; ++tap) {
    const int source = links[flipped ? volume - 1 - tap : tap];
    if (source < 0) continue;
    total += row_quad<float>(feats, source, channels, channel) *
             row_quad<float>(weight, tap, channels, channel);
  }
  if (shifted) total += channel_quad(shift, channels, channel);
  store_row_quad(out, row, channels, channel, total);
}

// One thread per quad, tap and split, which sums every n_splits-th row.
KERNEL(
    depthwise_weight_gradient, inputs(feats, cotangent, table),
    sizes(first_row, n_rows, channels, volume, flipped, n_splits), outputs(partials)) {
  const int channel = 4 * thread_position_in_grid.x, item = thread_position_in_grid.y;
  const int tap = flipped ? volume - 1 - item % volume : item % volume;
  float4 total = float4(0.0f);
  for (int row = first_row + item / volume; row < first_row + n_rows; row += n_splits) {
    const int source = table[offset_of(row, volume, tap)];
    if (source < 0) continue;
    total += row_quad<float>(feats, source, channels, channel) *
             row_quad<float>(cotangent, row, channels, channel);
  }
  store_row_quad(partials, item, channels, channel, total);
}
