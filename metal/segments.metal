// Reductions over segments of rows.
//
// A segment can hold one row or millions, and the host does not know which. So the entries are also
// cut into chunks of `fan`, and those into runs of `fan` chunks. Chunks and runs are reduced first,
// in parallel; a segment then takes whole runs, whole chunks, and single entries only at its ends.
#include "common.h"

// The same numbers as in mlx_lattice/backend/metal/segments.py.
enum SegmentMode { kSum, kMean, kMax, kCountMatches, kSumMatches };

// A partial result is stored as five floats: a quad and its weight.
struct Partial {
  float4 quad;
  float weight;
};

template <typename T>
struct Entries {
  const device T* values;
  const device int* sources;
  const device float* weights;
  const device float* payload;
  int mode, weighted, channels, channel;
  float4 wanted;
};

METAL_FUNC Partial empty_partial(int mode) {
  const Partial empty = {float4(mode == kMax ? -INFINITY : 0.0f), 0.0f};
  return empty;
}

METAL_FUNC void merge_into(thread Partial& total, float4 quad, float weight, int mode) {
  total.weight += weight;
  if (mode != kMax) {
    total.quad += quad;
    return;
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    const float value = quad[i];
    if (value > total.quad[i] || isnan(value)) total.quad[i] = value;
  }
}

template <typename T>
METAL_FUNC void merge_entries(thread Partial& total, Entries<T> entries, int begin, int end) {
  for (int entry = begin; entry < end; ++entry) {
    const int source = entries.sources[entry];
    if (source < 0) continue;
    const float weight = entries.weighted ? entries.weights[entry] : 1.0f;
    float4 quad = row_quad<float>(entries.values, source, entries.channels, entries.channel);
    if (entries.mode >= kCountMatches) {
      float4 carried = float4(1.0f);
      if (entries.mode == kSumMatches) {
        carried = row_quad<float>(entries.payload, source, entries.channels, entries.channel);
      }
      UNROLL for (int i = 0; i < 4; ++i) quad[i] = quad[i] == entries.wanted[i] ? carried[i] : 0.0f;
    }
    merge_into(total, quad * weight, weight, entries.mode);
  }
}

METAL_FUNC size_t partial_at(int index, int channels, int channel) {
  return offset_of(index, (channels + 3) / 4, channel / 4) * 5;
}

METAL_FUNC void merge_partials(
    thread Partial& total, const device float* partials, int begin, int end, int mode, int channels,
    int channel) {
  for (int index = begin; index < end; ++index) {
    const device float* from = partials + partial_at(index, channels, channel);
    merge_into(total, load_quad<float>(from, 4), from[4], mode);
  }
}

METAL_FUNC void store_partial(device float* to, Partial partial) {
  store_quad(to, partial.quad, 4);
  to[4] = partial.weight;
}

// One thread per quad and chunk. A chunk that is not inside one segment is never used.
KERNEL(
    reduce_chunks, inputs(values, offsets, sources, weights, wanted, payload),
    sizes(mode, weighted, channels, fan, n_segments), outputs(chunks)) {
  const int channel = 4 * thread_position_in_grid.x, chunk = thread_position_in_grid.y;
  const int begin = chunk * fan, end = begin + fan;
  int owner = 0, high = n_segments - 1;
  while (owner < high) {
    const int middle = owner + (high - owner) / 2;
    if (offsets[middle + 1] <= begin) {
      owner = middle + 1;
    } else {
      high = middle;
    }
  }
  Partial total = empty_partial(mode);
  if (end <= offsets[owner + 1]) {
    const float4 sought =
        row_quad<float>(wanted, mode >= kCountMatches ? owner : -1, channels, channel);
    const Entries<T> entries = {values,   sources,  weights, payload, mode,
                                weighted, channels, channel, sought};
    merge_entries(total, entries, begin, end);
  }
  store_partial(chunks + partial_at(chunk, channels, channel), total);
}

// One thread per quad and run.
KERNEL(reduce_runs, inputs(chunks), sizes(mode, channels, fan), outputs(runs)) {
  const int channel = 4 * thread_position_in_grid.x, run = thread_position_in_grid.y;
  Partial total = empty_partial(mode);
  merge_partials(total, chunks, run * fan, (run + 1) * fan, mode, channels, channel);
  store_partial(runs + partial_at(run, channels, channel), total);
}

// One thread per quad and segment. `fan` is 0 if every segment is known to be short.
KERNEL(
    reduce_segments, inputs(values, offsets, sources, weights, wanted, payload, chunks, runs),
    sizes(mode, weighted, channels, fan), outputs(out)) {
  const int channel = 4 * thread_position_in_grid.x, segment = thread_position_in_grid.y;
  const float4 sought =
      row_quad<float>(wanted, mode >= kCountMatches ? segment : -1, channels, channel);
  const Entries<T> entries = {values,   sources,  weights, payload, mode,
                              weighted, channels, channel, sought};
  Partial total = empty_partial(mode);
  int begin = offsets[segment];
  const int end = offsets[segment + 1];
  if (fan > 0 && end - begin >= 2 * fan) {
    int chunk = (begin + fan - 1) / fan;
    const int end_chunk = end / fan, run = (chunk + fan - 1) / fan, end_run = end_chunk / fan;
    merge_entries(total, entries, begin, chunk * fan);
    if (run < end_run) {
      merge_partials(total, chunks, chunk, run * fan, mode, channels, channel);
      merge_partials(total, runs, run, end_run, mode, channels, channel);
      chunk = end_run * fan;
    }
    merge_partials(total, chunks, chunk, end_chunk, mode, channels, channel);
    begin = end_chunk * fan;
  }
  merge_entries(total, entries, begin, end);
  if (mode == kMean || mode == kMax) {
    if (total.weight == 0.0f) {
      total.quad = float4(0.0f);
    } else if (mode == kMean) {
      total.quad /= total.weight;
    }
  }
  store_row_quad(out, segment, channels, channel, total.quad);
}
