// The weight gradient of a convolution, over the links of each tap as list_links has listed them.
//
// A threadgroup sums 32 output by COLUMNS input channels of one item. An item is a tap or, where
// the taps alone would leave the GPU idle, a split of one. There are `n_extra` more items than
// taps, and they go to the taps with the most links. Every order of sums is fixed.
#include "simdgroup.h"

// The links of this launch: those from `first` to `end` in each tap's list. Of a mirrored map only
// the taps up to the middle are listed, and the others are those with their sides swapped.
struct TapLists {
  const device int* counts;
  int volume, n_listed, first, end, linked, n_extra;
};

METAL_FUNC int list_of(TapLists lists, int tap) {
  return tap < lists.n_listed ? tap : lists.volume - 1 - tap;
}

METAL_FUNC int end_of(TapLists lists, int tap) {
  return lists.linked ? min(lists.counts[list_of(lists, tap)], lists.end) : lists.end;
}

// A step is 16 links.
METAL_FUNC int count_steps(TapLists lists, int tap) {
  return tap < lists.volume ? (max(end_of(lists, tap) - lists.first, 0) + 15) >> 4 : 0;
}

struct Splits {
  int tap, first_item, count;
};

// The splits of tap `wanted`, or of the tap that owns item `wanted`. A spare item has none.
METAL_FUNC Splits find_splits(TapLists lists, int wanted, bool is_tap, int lane) {
  Splits found = {wanted, wanted, 1};
  if (lists.n_extra == 0) return found;
  int total = 0;
  for (int tap = lane; tap < lists.volume; tap += 32) total += count_steps(lists, tap);
  const int most_steps = simd_sum(total) / lists.n_extra + 1;
  int3 mine = int3(0);
  for (int start = 0, n_items = 0; start < lists.volume; start += 32) {
    const int tap = start + lane;
    const int count = tap < lists.volume ? 1 + count_steps(lists, tap) / most_steps : 0;
    const int first = n_items + simd_prefix_exclusive_sum(count);
    if (is_tap ? tap == wanted : first <= wanted && wanted < first + count) {
      mine = int3(tap, first, count);
    }
    n_items += simd_sum(count);
  }
  found.tap = simd_sum(mine.x);
  found.first_item = simd_sum(mine.y);
  found.count = simd_sum(mine.z);
  return found;
}

// A lane's rows of the cotangent and of the features, for one step.
struct StepRows {
  int targets[4], sources[2];
};

METAL_FUNC StepRows
rows_at(const device int* targets, const device int* sources, int first, LanePlace place) {
  StepRows rows;
  UNROLL for (int i = 0; i < 4; ++i) rows.targets[i] = targets[first + cotangent_link(place, i)];
  UNROLL for (int i = 0; i < 2; ++i) rows.sources[i] = sources[first + place.row + 8 * i];
  return rows;
}

// Its SIMDS SIMD groups take the item's steps in turn. So do the splits of a tap, and so all items
// sweep over the rows at about the same pace, and find each other's rows in the cache. If LARGE, an
// operand has 4 GB or more.
KERNEL(
    weight_gradient, inputs(feats, cotangent, targets, sources, counts),
    sizes(first, end, capacity, n_extra, volume, n_listed, linked, out_channels, in_channels),
    outputs(partials)) {
  constexpr int kBlocks = COLUMNS / 16;
  threadgroup float4 shared[32 * 4 * kBlocks];
  const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
  const LanePlace place = place_of_lane(lane);
  const int tile = threadgroup_position_in_grid.x, item = threadgroup_position_in_grid.y;
  const int in_tiles = (in_channels + COLUMNS - 1) / COLUMNS;
  const int first_out = tile / in_tiles * 32, first_in = tile % in_tiles * COLUMNS + 4 * place.pair;
  const TapLists lists = {counts, volume, n_listed, first, end, linked, n_extra};
  const Splits splits = find_splits(lists, item, false, lane);
  const size_t list = offset_of(list_of(lists, splits.tap), capacity, 0);
  const device int* own_targets = (splits.tap < n_listed ? targets : sources) + list;
  const device int* own_sources = (splits.tap < n_listed ? sources : targets) + list;
  const int last = splits.count > 0 ? end_of(lists, splits.tap) : 0;
  const int stride = 16 * SIMDS * splits.count;
  int at = first + 16 * (SIMDS * (item - splits.first_item) + simd);

  float4 sums[4 * kBlocks];
  UNROLL for (int i = 0; i < 4 * kBlocks; ++i) sums[i] = float4(0.0f);
  vec<T, 4> left[4], right[2 * kBlocks];

  // Whole steps need no checks, and their rows are read one step ahead. A quad or a block past the
  // last channel reads the first in its place, and its sums are never written.
  typedef conditional_t<LARGE, size_t, uint> Offset;
  const int remaining = in_channels - tile % in_tiles * COLUMNS;
  const bool fits = remaining >= COLUMNS || remaining % (remaining < 16 ? 4 : 16) == 0;
  const int last_whole = fits && out_channels % 4 == 0 ? last - 16 : -1;
  StepRows next = rows_at(own_targets, own_sources, min(at, capacity - 16), place);
  NO_UNROLL while (at <= last_whole) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int channel = first_out + cotangent_channel(place, i);
      const Offset offset =
          bytes_to<Offset, T>(next.targets[i], out_channels, channel < out_channels ? channel : 0);
      left[i] = load_quad<T>(past(cotangent, offset), 4);
    }
    UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
      const int channel = first_in < in_channels ? first_in : 0;
      const Offset offset = bytes_to<Offset, T>(next.sources[i % 2], in_channels, channel);
      right[i] = load_quad<T>(past(feats + (i / 2 * 16 < remaining ? i / 2 * 16 : 0), offset), 4);
    }
    at += stride;
    next = rows_at(own_targets, own_sources, min(at, capacity - 16), place);
    multiply_links<kBlocks, T>(sums, left, right);
  }
  NO_UNROLL for (; at < last; at += stride) {
    const StepRows rows = rows_at(own_targets, own_sources, at, place);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = at + cotangent_link(place, i) < last ? rows.targets[i] : -1;
      left[i] = row_quad<T>(cotangent, row, out_channels, first_out + cotangent_channel(place, i));
    }
    UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
      const int row = at + place.row + 8 * (i % 2) < last ? rows.sources[i % 2] : -1;
      right[i] = row_quad<T>(feats, row, in_channels, first_in + 16 * (i / 2));
    }
    multiply_links<kBlocks, T>(sums, left, right);
  }

  // Each SIMD group hands its total to the next.
  for (int turn = 1; turn < SIMDS; ++turn) {
    if (simd == turn - 1) {
      UNROLL for (int i = 0; i < 4 * kBlocks; ++i) shared[32 * i + lane] = sums[i];
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    if (simd == turn) {
      UNROLL for (int i = 0; i < 4 * kBlocks; ++i) sums[i] += shared[32 * i + lane];
    }
  }
  if (simd != SIMDS - 1) return;
  UNROLL for (int i = 0; i < 4 * kBlocks; ++i) {
    const int channel = first_out + gradient_channel(place, i / kBlocks);
    if (channel < out_channels) {
      const int row = channel * (volume + n_extra) + item;
      store_row_quad(partials, row, in_channels, first_in + 16 * (i % kBlocks), sums[i]);
    }
  }
}

// One thread per quad and tap, in whole SIMD groups.
KERNEL(
    sum_splits, inputs(partials, counts),
    sizes(first, end, capacity, n_extra, volume, n_listed, linked, out_channels, in_channels),
    outputs(gradient)) {
  const int quad = thread_position_in_grid.x, tap = thread_position_in_grid.y;
  const TapLists lists = {counts, volume, n_listed, first, end, linked, n_extra};
  const Splits splits = find_splits(lists, tap, true, int(thread_index_in_simdgroup));
  const int quads = (in_channels + 3) / 4, channel = quad / quads, column = 4 * (quad % quads);
  if (channel >= out_channels) return;
  const int first_row = channel * (volume + n_extra) + splits.first_item;
  float4 total = float4(0.0f);
  for (int split = 0; split < splits.count; ++split) {
    total += row_quad<float>(partials, first_row + split, in_channels, column);
  }
  store_row_quad(gradient, channel * volume + tap, in_channels, column, total);
}
