// Per-channel maps and statistics. A statistic is summed in `n_splits` parts, each over every
// n_splits-th row, so that adjacent threads read adjacent memory.
#include "common.h"
#include "epilogue.h"

template <typename T>
METAL_FUNC float4 centered_quad(
    const device T* values, const device float* center, int centered, int row, int channels,
    int channel) {
  const float4 quad = row_quad<float>(values, row, channels, channel);
  return centered ? quad - channel_quad(center, channels, channel) : quad;
}

// The gradient through a ReLU whose output was `gate`.
template <typename T, typename Gate>
METAL_FUNC float4 gated_quad(
    const device T* cotangent, const device Gate* gate, int gated, int row, int channels,
    int channel) {
  float4 quad = row_quad<float>(cotangent, row, channels, channel);
  if (gated) {
    const float4 output = row_quad<float>(gate, row, channels, channel);
    UNROLL for (int i = 0; i < 4; ++i) quad[i] = output[i] > 0.0f ? quad[i] : 0.0f;
  }
  return quad;
}

// One thread per quad and row.
KERNEL(
    channel_affine, inputs(values, residual, bias, center, variance, scale, shift),
    sizes(channels, steps, eps_bits), outputs(out)) {
  const int channel = 4 * thread_position_in_grid.x, row = thread_position_in_grid.y;
  const EpilogueOperands<T, V> epilogue = {residual, bias,  center, variance,
                                           scale,    shift, steps,  eps_bits};
  float4 quad = row_quad<float>(values, row, channels, channel);
  const Line line = line_of(epilogue, channels, channel);
  finish_quads<1>(out, &quad, &row, 0, line, epilogue, channels, channel);
}

// One thread per quad and row.
KERNEL(
    channel_combine, inputs(cotangent, gate, values, scale, center, slope, shift),
    sizes(channels, gated, scaled, has_values, centered), outputs(out)) {
  const int channel = 4 * thread_position_in_grid.x, row = thread_position_in_grid.y;
  float4 total = gated_quad(cotangent, gate, gated, row, channels, channel);
  if (scaled) total *= channel_quad(scale, channels, channel);
  if (has_values) {
    total += centered_quad(values, center, centered, row, channels, channel) *
             channel_quad(slope, channels, channel);
    total += channel_quad(shift, channels, channel);
  }
  store_row_quad(out, row, channels, channel, total);
}

// One thread per quad and split. A split's two sums are adjacent rows of `partials`.
KERNEL(
    channel_sums, inputs(cotangent, gate, values, center),
    sizes(n_rows, channels, n_splits, gated, has_values, centered), outputs(partials)) {
  const int channel = 4 * thread_position_in_grid.x, split = thread_position_in_grid.y;
  float4 total = float4(0.0f), spread = float4(0.0f);
  for (int row = split; row < n_rows; row += n_splits) {
    const float4 quad = gated_quad(cotangent, gate, gated, row, channels, channel);
    total += quad;
    if (has_values)
      spread += quad * centered_quad(values, center, centered, row, channels, channel);
  }
  store_row_quad(partials, 2 * split, channels, channel, total);
  store_row_quad(partials, 2 * split + 1, channels, channel, spread);
}

// One SIMD group per quad. From the partial sums of a batch norm's cotangent, makes the gradients
// of its scale and shift, and the vectors with which channel_combine makes that of its values.
KERNEL(
    merge_norm_sums, inputs(partials, variance, scale),
    sizes(n_rows, channels, n_splits, scaled, eps_bits),
    outputs(of_scale, of_shift, gains, slopes, shifts)) {
  const int lane = thread_index_in_simdgroup;
  const int channel = 4 * (threadgroup_position_in_grid.x * 4 + simdgroup_index_in_threadgroup);
  float4 total = float4(0.0f), spread = float4(0.0f);
  for (int split = lane; split < n_splits; split += 32) {
    total += row_quad<float>(partials, 2 * split, channels, channel);
    spread += row_quad<float>(partials, 2 * split + 1, channels, channel);
  }
  total = simd_sum(total);
  spread = simd_sum(spread);
  if (lane != 0) return;
  const float4 inverse =
      precise::rsqrt(channel_quad(variance, channels, channel) + as_type<float>(eps_bits));
  const float4 gain = scaled ? inverse * channel_quad(scale, channels, channel) : inverse;
  spread *= inverse;
  store_row_quad(of_scale, 0, channels, channel, spread);
  store_row_quad(of_shift, 0, channels, channel, total);
  store_row_quad(gains, 0, channels, channel, gain);
  store_row_quad(slopes, 0, channels, channel, -gain * spread * (inverse / float(n_rows)));
  store_row_quad(shifts, 0, channels, channel, -gain * total / float(n_rows));
}

// One thread per quad and split: Welford's running mean and sum of squared deviations. Values are
// measured from the first row, which keeps them small and a constant channel exact.
KERNEL(split_moments, inputs(values), sizes(n_rows, channels, n_splits), outputs(partials)) {
  const int channel = 4 * thread_position_in_grid.x, split = thread_position_in_grid.y;
  const float4 origin = row_quad<float>(values, 0, channels, channel);
  float4 mean = float4(0.0f), squares = float4(0.0f);
  int count = 0;
  for (int row = split; row < n_rows; row += n_splits) {
    const float4 moved = row_quad<float>(values, row, channels, channel) - origin;
    const float4 deviation = moved - mean;
    mean += deviation * (1.0f / float(++count));
    squares += deviation * (moved - mean);
  }
  store_row_quad(partials, 2 * split, channels, channel, mean);
  store_row_quad(partials, 2 * split + 1, channels, channel, squares);
}

// One SIMD group per quad.
KERNEL(
    merge_moments, inputs(values, partials), sizes(n_rows, channels, n_splits),
    outputs(means, variances)) {
  const int lane = thread_index_in_simdgroup;
  const int channel = 4 * (threadgroup_position_in_grid.x * 4 + simdgroup_index_in_threadgroup);
  const int rows_each = n_rows / n_splits, n_longer = n_rows % n_splits;
  float4 total = float4(0.0f), squares = float4(0.0f);
  for (int split = lane; split < n_splits; split += 32) {
    const float count = float(rows_each + (split < n_longer));
    total += count * row_quad<float>(partials, 2 * split, channels, channel);
  }
  const float4 mean = simd_sum(total) / float(n_rows);
  for (int split = lane; split < n_splits; split += 32) {
    const float count = float(rows_each + (split < n_longer));
    const float4 deviation = row_quad<float>(partials, 2 * split, channels, channel) - mean;
    squares +=
        row_quad<float>(partials, 2 * split + 1, channels, channel) + count * deviation * deviation;
  }
  const float4 variance = simd_sum(squares) / float(n_rows);
  if (lane == 0) {
    store_row_quad(
        means, 0, channels, channel, row_quad<float>(values, 0, channels, channel) + mean);
    store_row_quad(variances, 0, channels, channel, variance);
  }
}
