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
      for (int vector = 0; vector < Vectors; ++vector) body(row, vector * kLanes, sums[row][vector]);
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

// What a tile fetches for later ones, a little at each step, so that memory and arithmetic overlap.
struct Lookahead {
  const char* rows[8];
  int row_step;
  const char* weights;
  int weight_lines;
};

constexpr int kStepChannels = 16;

template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_rows(const float* const* inputs, int depth,
                                             const float* tile, int tile_width,
                                             float* const* outputs, int column,
                                             const Lookahead& ahead) {
  const int width = kTileVectors * kLanes == kTileWidth ? Vectors * kLanes : tile_width;
  RegisterTile<Rows, Vectors> registers;
  registers.for_each([&](int row, int at, Vec& sum) LATTICE_LAMBDA {
    sum = load(outputs[row] + column, at);
  });
  const float* rows[Rows];
  LATTICE_UNROLL
  for (int row = 0; row < Rows; ++row) rows[row] = inputs[row];
  const float* weights = tile + column;
  const auto add_channel = [&](int64_t channel) LATTICE_LAMBDA {
    registers.add([&](int row) LATTICE_LAMBDA { return rows[row][channel]; }, weights);
    weights += width;
  };

  int64_t channel = 0;
  for (int step = 0; channel + kStepChannels <= depth; ++step) {
    if (column == 0) {
      LATTICE_UNROLL
      for (int row = 0; row < Rows; ++row) fetch(beyond(ahead.rows[row], step * ahead.row_step));
      for (int line = 0; line < ahead.weight_lines; ++line) {
        fetch_to_l2(beyond(ahead.weights, (step * ahead.weight_lines + line) * kCacheLine));
      }
    }
    for (const int64_t end = channel + kStepChannels; channel < end; channel += 4) {
      LATTICE_UNROLL
      for (int i = 0; i < 4; ++i) add_channel(channel + i);
    }
  }
  _Pragma("GCC unroll 1")
  for (; channel < depth; ++channel) add_channel(channel);

  registers.for_each([&](int row, int at, Vec& sum) LATTICE_LAMBDA {
    store(outputs[row] + column, at, sum);
  });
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
  const Matrix feats = product.feats;
  const Links links = product.links;
  const Sums sums = product.sums;
  const int depth = feats.columns;
  alignas(kCacheLine) float widened[kRows][kTileDepth];

  Lookahead ahead;
  ahead.row_step = kStepChannels * sizeof(T);
  ahead.weights = reinterpret_cast<const char*>(product.next_tile);
  ahead.weight_lines = 0;
  if (product.next_tile) {
    ahead.weight_lines = lesser<int>(16, ceil_div(sums.width, ceil_div(links.count, kRows)));
  }
  // A shallow tile is over sooner than memory answers, so it looks further ahead.
  const int distance = kRows * (depth <= 64 ? 3 : 1);

  for (int first = 0; first < links.count; first += kRows) {
    const int count = lesser(kRows, links.count - first);
    const float* inputs[kRows];
    float* outputs[kRows];
    LATTICE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int link = lesser(first + row, links.count - 1);
      const char* input = feats.row(links.sources[link]);
      if constexpr (sizeof(T) == 4) {
        inputs[row] = reinterpret_cast<const float*>(input);
      } else {
        widen_row<T>(input, depth, widened[row]);
        inputs[row] = widened[row];
      }
      outputs[row] = sums.at(links.slots[link]);
      ahead.rows[row] = feats.row(links.sources[lesser(link + distance, links.count - 1)]);
      fetch(ahead.rows[row] + depth * sizeof(T) - 1);
    }
    with_constant<kRows>(count, [&](auto rows) LATTICE_LAMBDA {
      for (int column = 0; column < sums.width; column += Vectors * kLanes) {
        multiply_rows<rows.value, Vectors>(inputs, depth, product.tile, sums.width, outputs, column,
                                           ahead);
      }
    });
    ahead.weights = beyond(ahead.weights, ahead.weight_lines * (depth / kStepChannels) * kCacheLine);
    if (product.finish) {
      const int slot = links.slots[first];
      finish_slots(sums, slot, slot + count, links.slots[0] + links.count, *product.finish);
    }
  }
}

inline void multiply(const TapProduct& product) {
  with_type(product.feats.dtype, [&]<typename T>(T) {
    with_tile_vectors(product.sums.width,
                      [&](auto vectors) { multiply_links<T, vectors.value>(product); });
  });
}

// Each step also fetches the line at `offset` in one of the upcoming rows.
template <int Rows, int Vectors>
__attribute__((noinline)) void multiply_columns(const OuterProduct& product, int first_row,
                                                int column, const char* const* upcoming,
                                                int64_t offset) {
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
  _Pragma("GCC unroll 2")
  for (int64_t pair = 0, count = product.left.rows; pair < count; ++pair) {
    if (upcoming) fetch_to_l2(beyond(upcoming[pair], offset));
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
        with_constant<kRows>(product.left.columns - row, [&](auto rows) {
          multiply_columns<rows.value, kVectors>(product, row, column, upcoming, offset);
        });
        if (side < 2 && (offset += kCacheLine) >= product.upcoming_bytes[side]) ++side, offset = 0;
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
