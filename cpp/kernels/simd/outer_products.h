// The sums of outer products that make up a weight's gradient.
#pragma once

#include "kernels/simd/register_tile.h"

namespace lattice::LATTICE_ISA {

// Call body(Constant<vectors>) with the width of the register tiles that cover `width` columns.
template <int Most = kTileVectors, typename Body>
LATTICE_INLINE void with_tile_vectors(int width, const Body& body) {
  if constexpr (Most * kLanes <= kWidthStep) body(Constant<Most>{});
  else with_constant<Most>(width / kLanes, body);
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

// The first tile of a batch also brings the rows into the L1 cache, where the others find them.
template <int Rows, int Vectors>
__attribute__((noinline)) void correlate_columns(const NarrowOuterProduct& product, int first_row,
                                                 int column) {
  const int64_t width = product.width;
  float* sums = product.sums + first_row * width + column;
  RegisterTile<Rows, Vectors> registers;
  // A batch is summed apart, since adding each link to a large sum would round most of it away.
  registers.for_each([&](int, int, Vec& sum) LATTICE_LAMBDA { sum = Vec{}; });
  const auto add = [&](const RowPair& pair) LATTICE_LAMBDA {
    const float* left = in_register(reinterpret_cast<const float*>(pair.left) + first_row);
    registers.add([&](int row) LATTICE_LAMBDA { return left[row]; },
                  reinterpret_cast<const float*>(pair.right) + column);
  };
  const RowPair *pair = product.pairs, *const end = pair + product.count;
  if (first_row || column) {
    LATTICE_UNROLL_TWICE
    for (; pair < end; ++pair) add(*pair);
  } else {
    const int64_t left_end = product.height * sizeof(float) - 1;
    const int64_t right_end = width * sizeof(float) - 1;
    for (; pair < end; ++pair) {
      const RowPair soon = pair[kPairsAhead];
      fetch(soon.left), fetch(soon.right);
      if (left_end >= kCacheLine) fetch(soon.left + left_end);
      if (right_end >= kCacheLine) fetch(soon.right + right_end);
      add(*pair);
    }
  }
  registers.for_each([&](int row, int at, Vec& sum) LATTICE_LAMBDA {
    store(sums + row * width, at, load(sums + row * width, at) + sum);
  });
}

inline void multiply_narrow_outer(const NarrowOuterProduct& product) {
  constexpr int kMostVectors = kLanes == kWidthStep ? 2 : kTileVectors;
  for (int column = 0; column < product.width; column += kMostVectors * kLanes) {
    with_tile_vectors<kMostVectors>(product.width - column, [&](auto vectors) {
      // With no register spent on each row's address, these tiles can be taller.
      constexpr int kVectors = vectors.value;
      constexpr int kRows = kLanes < kWidthStep ? tile_rows(kVectors) : kVectors == 1 ? 16 : 11;
      for (int row = 0; row < product.height; row += kRows) {
        with_constant<kRows>(product.height - row, [&](auto rows) {
          correlate_columns<rows.value, kVectors>(product, row, column);
        });
      }
    });
  }
}

template <typename T>
LATTICE_INLINE void widen_padded(const char* from, int columns, float* to) {
  if (kLanes < kWidthStep && columns % kWidthStep) {
    const int last = columns / kWidthStep * kWidthStep;
    for (int lane = 0; lane < kWidthStep; lane += kLanes) store(to, last + lane, Vec{});
  }
  widen_row<T>(from, columns, to);
}

inline void gather(const char* const* addresses, int columns, Dtype dtype, const Matrix& result) {
  const Matrix out = result;
  with_type(dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t row = 0; row < out.rows; ++row) {
      widen_padded<T>(addresses[row], columns, reinterpret_cast<float*>(out.row(row)));
    }
  });
}

inline void gather_listed(const Matrix& matrix, const int32_t* rows, const Matrix& result) {
  constexpr int kAhead = 24;
  const Matrix from = matrix, out = result;
  with_type(from.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t at = 0; at < out.rows; ++at) {
      fetch_row(from.row(rows[lesser(at + kAhead, out.rows - 1)]), from.columns * sizeof(T));
      widen_padded<T>(from.row(rows[at]), from.columns, reinterpret_cast<float*>(out.row(at)));
    }
  });
}

}  // namespace lattice::LATTICE_ISA
