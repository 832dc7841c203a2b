// The matrix products of a convolution and of its weight gradient, over one register tile.
#pragma once

#include "kernels/simd/epilogue.h"

namespace lattice::LATTICE_ISA {

template <int Rows, int Vectors>
struct RegisterTile {
  Vec sums[Rows][Vectors];

  template <typename Body>
  LATTICE_INLINE void for_each(const Body& body) {
    LATTICE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LATTICE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector)
        body(row, vector * kLanes, sums[row][vector]);
    }
  }

  // Add the outer product of a column, left(row), and the row at `right`.
  template <typename Left>
  LATTICE_INLINE void add(const Left& left, const float* right) {
    Vec across[Vectors];
    LATTICE_UNROLL
    for (int vector = 0; vector < Vectors; ++vector) across[vector] = load(right, vector * kLanes);
    LATTICE_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec down = splat(left(row));
      LATTICE_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        sums[row][vector] = multiply_add(down, across[vector], sums[row][vector]);
      }
    }
  }
};

// Call body(Constant<vectors>) with the width of the register tiles that cover `width` columns.
template <typename Body>
LATTICE_INLINE void with_tile_vectors(int width, const Body& body) {
  if constexpr (kTileVectors * kLanes <= kWidthStep) body(Constant<kTileVectors>{});
  else with_constant<kTileVectors>(width / kLanes, body);
}

// The rows that one register tile multiplies, and what it fetches for later tiles: a little at each
// step, so that memory and arithmetic overlap.
struct TileRows {
  const char* inputs;
  int64_t input_stride;
  const int32_t* sources;
  int depth;
  const float* tile;
  Sums sums;
  const uint16_t* slots;

  const char* upcoming;
  int64_t upcoming_stride;
  const int32_t* upcoming_sources;
  int upcoming_step;
  const char* weights;
  int weight_lines;
};

constexpr int kStepChannels = 16;

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_rows(const TileRows& job, int column) {
  const int width = kTileVectors * kLanes == kTileWidth ? Vectors * kLanes : job.sums.width;
  float* const sums = job.sums.data + column;
  const auto sums_of = [&](int row) LATTICE_LAMBDA {
    return sums + (job.slots[row] - int64_t{job.sums.first_slot}) * width;
  };
  RegisterTile<Rows, Vectors> registers;
  registers.for_each([&](int row, int at, Vec& sum) LATTICE_LAMBDA {
    sum = Vec{};
    if (at % kWidthStep == 0) fetch(sums_of(row) + at);
  });
  const float* rows[Rows];
  LATTICE_UNROLL
  for (int row = 0; row < Rows; ++row) {
    rows[row] = reinterpret_cast<const float*>(job.inputs + job.sources[row] * job.input_stride);
  }
  const float* weights = job.tile + column;
  const auto add_channel = [&](int64_t channel) LATTICE_LAMBDA {
    registers.add([&](int row) LATTICE_LAMBDA { return rows[row][channel]; }, weights);
    weights += width;
  };

  int64_t channel = 0;
  for (int step = 0; channel + kStepChannels <= job.depth; ++step) {
    asm volatile("" ::: "memory");  // Hoisting these addresses would spill the loop's registers.
    if (column == 0) {
      const char* line = beyond(job.upcoming, step * job.upcoming_step);
      LATTICE_UNROLL
      for (int row = 0; row < Rows; ++row) {
        fetch(beyond(line, job.upcoming_sources[row] * job.upcoming_stride));
      }
      for (int at = step * job.weight_lines, end = at + job.weight_lines; at < end; ++at) {
        fetch_to_l2(beyond(job.weights, at * kCacheLine));
      }
    }
    // Unrolled, the steps overlap until the sums spill to memory, and gain nothing.
    LATTICE_NO_UNROLL
    for (const int64_t end = channel + kStepChannels; channel < end; ++channel)
      add_channel(channel);
  }
  LATTICE_NO_UNROLL
  for (; channel < job.depth; ++channel) add_channel(channel);

  asm volatile("" ::: "memory");
  float* outputs[Rows];
  LATTICE_UNROLL
  for (int row = 0; row < Rows; ++row) outputs[row] = sums_of(row);
  registers.for_each([&](int row, int at, Vec& sum)
                         LATTICE_LAMBDA { store(outputs[row], at, load(outputs[row], at) + sum); });
}

template <typename T>
LATTICE_INLINE void widen_row(const char* from, int columns, float* to) {
  for_vectors(columns, [&](int column, auto lanes) LATTICE_LAMBDA {
    store(to, column, load<T>(from, column, lanes));
    asm volatile("");  // Keeps this short loop from becoming a call to memcpy.
  });
}

template <typename T, int Vectors>
void multiply_links(const TapProduct& product) {
  constexpr int kRows = tile_rows(Vectors);
  static constexpr int32_t kInOrder[] = {0, 1, 2, 3, 4, 5, 6, 7};
  const Matrix feats = product.feats;
  const Links links = product.links;
  const int depth = feats.columns;
  alignas(kCacheLine) float widened[kRows][kTileDepth];

  TileRows job{feats.data,
               feats.stride,
               kInOrder,
               depth,
               product.tile,
               product.sums,
               nullptr,
               feats.data,
               feats.stride,
               kInOrder,
               kStepChannels * sizeof(T),
               reinterpret_cast<const char*>(product.next_tile),
               0};
  if (sizeof(T) != 4)
    job.inputs = reinterpret_cast<char*>(widened), job.input_stride = sizeof widened[0];
  if (job.weights)
    job.weight_lines = lesser<int>(16, ceil_div(job.sums.width, ceil_div(links.count, kRows)));
  // A shallow tile is over sooner than memory answers, so it looks further ahead.
  const int distance = kRows * (depth <= 64 ? 2 : 1);
  // The steps miss the last line of a row that starts or ends inside one.
  const bool is_ragged = depth % kStepChannels ||
                         (reinterpret_cast<uintptr_t>(feats.data) | feats.stride) % kCacheLine;

  for (int first = 0; first < links.count; first += kRows) {
    const int count = lesser(kRows, links.count - first);
    job.slots = links.slots + first;
    job.upcoming_sources = links.sources + first;
    if (const int over = first + distance + count - links.count; over <= 0) {
      job.upcoming_sources += distance;
    } else if (product.next_links.count >= count) {
      const int at = lesser(over > count ? over - count : 0, product.next_links.count - count);
      job.upcoming = product.next_feats.data;
      job.upcoming_stride = product.next_feats.stride;
      job.upcoming_sources = product.next_links.sources + at;
    } else {
      job.upcoming = feats.data, job.upcoming_stride = feats.stride;
    }
    for (int row = 0; is_ragged && row < count; ++row) {
      fetch(beyond(job.upcoming,
                   job.upcoming_sources[row] * job.upcoming_stride + depth * sizeof(T) - 1));
    }
    if constexpr (sizeof(T) == 4) {
      job.sources = links.sources + first;
    } else {
      for (int row = 0; row < count; ++row) {
        widen_row<T>(feats.row(links.sources[first + row]), depth, widened[row]);
      }
    }
    with_constant<kRows>(count, [&](auto rows) LATTICE_LAMBDA {
      for (int column = 0; column < job.sums.width; column += Vectors * kLanes) {
        multiply_rows<rows.value, Vectors>(job, column);
      }
    });
    job.weights = beyond(job.weights, job.weight_lines * (depth / kStepChannels) * kCacheLine);
    if (product.finish) {
      const int slot = links.slots[first];
      finish_slots(job.sums, slot, slot + count, links.slots[0] + links.count, *product.finish);
    }
  }
}

inline void multiply(const TapProduct& product) {
  with_type(product.feats.dtype, [&]<typename T>(T) {
    with_tile_vectors(product.sums.width,
                      [&](auto vectors) { multiply_links<T, vectors.value>(product); });
  });
}

// Each step also fetches the bytes at `offset` and `last` in one of the upcoming rows.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_columns(const OuterProduct& product, int first_row,
                                                int column, const char* const* upcoming,
                                                int64_t offset, int64_t last) {
  RegisterTile<Rows, Vectors> registers;
  float* sums = product.sums + int64_t{first_row} * product.right.columns + column;
  const int64_t width = product.right.columns;
  registers.for_each([&](int row, int at, Vec& sum) LATTICE_LAMBDA {
    sum = Vec{};
    fetch(sums + row * width + at);
  });
  const float* left = reinterpret_cast<const float*>(product.left.data) + first_row;
  const float* right = reinterpret_cast<const float*>(product.right.data) + column;
  const int64_t left_step = product.left.stride / 4, right_step = product.right.stride / 4;
  LATTICE_UNROLL_TWICE
  for (int64_t pair = 0, count = product.left.rows; pair < count; ++pair) {
    if (upcoming) {
      fetch_to_l2(beyond(upcoming[pair], offset));
      if (last != offset) fetch_to_l2(beyond(upcoming[pair], last));
    }
    registers.add([&](int row) LATTICE_LAMBDA { return left[row]; }, right);
    left += left_step;
    right += right_step;
  }
  registers.for_each([&](int row, int at, Vec& sum) LATTICE_LAMBDA {
    store(sums + row * width, at, load(sums + row * width, at) + sum);
  });
}

inline void multiply_outer(const OuterProduct& product) {
  int side = 0, offset = 0;
  const int width = product.right.columns;
  for (int column = 0; column < width;) {
    // Panels of nearly equal width: 96 columns are two of 48.
    const int panels = ceil_div(width - column, kTileVectors * kLanes);
    const int panel = ceil_div((width - column) / kLanes, panels) * kLanes;
    with_tile_vectors(panel, [&](auto vectors) {
      constexpr int kVectors = vectors.value, kRows = tile_rows(kVectors);
      for (int row = 0; row < product.left.columns; row += kRows) {
        const char* const* upcoming = side < 2 ? product.upcoming[side] : nullptr;
        // A row that starts inside a cache line ends in one more.
        const bool ends_row = upcoming && offset + kCacheLine >= product.upcoming_bytes[side];
        const int last = ends_row ? product.upcoming_bytes[side] - 1 : offset;
        with_constant<kRows>(product.left.columns - row, [&](auto rows) {
          multiply_columns<rows.value, kVectors>(product, row, column, upcoming, offset, last);
        });
        side += ends_row;
        offset = ends_row ? 0 : offset + kCacheLine;
      }
      column += kVectors * kLanes;
    });
  }
}

inline void gather(const char* const* addresses, int columns, Dtype dtype, const Matrix& result) {
  const Matrix out = result;
  with_type(dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t row = 0; row < out.rows; ++row) {
      float* to = reinterpret_cast<float*>(out.row(row));
      if (kLanes < kWidthStep && columns % kWidthStep) {
        const int last = columns / kWidthStep * kWidthStep;
        for (int lane = 0; lane < kWidthStep; lane += kLanes) store(to, last + lane, Vec{});
      }
      widen_row<T>(addresses[row], columns, to);
    }
  });
}

}  // namespace lattice::LATTICE_ISA
