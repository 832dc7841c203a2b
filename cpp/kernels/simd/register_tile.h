// The sums that a matrix product holds in registers, and the rows that it reads.
#pragma once

#include "kernels/simd/vector.h"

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

// Hides where a pointer came from. Loads near it are then addressed by one register and a constant,
// which on x86 is half the work of two registers.
template <typename T>
LATTICE_INLINE T* in_register(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <typename T>
LATTICE_INLINE void widen_row(const char* from, int columns, float* to) {
  for_vectors(columns, [&](int column, auto lanes) LATTICE_LAMBDA {
    store(to, column, load<T>(from, column, lanes));
    asm volatile("");  // Keeps this short loop from becoming a call to memcpy.
  });
}

}  // namespace lattice::LATTICE_ISA
