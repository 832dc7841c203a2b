// Writing finished rows: scale, shift, residual and activation.
#pragma once

#include "kernels/simd/curves.h"

namespace lattice::LATTICE_ISA {

// Write output row `row`, whose values before the epilogue are value_at(column, lanes).
template <typename T, typename Source>
LATTICE_INLINE void write_row(const Destination& to, int64_t row, const Source& value_at) {
  const Epilogue& epilogue = to.epilogue;
  char* out = to.out.row(row);
  const char* residual = epilogue.residual ? epilogue.residual.row(row) : nullptr;
  for_vectors(to.out.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
    Vec value = value_at(column, lanes);
    if (epilogue.scale) value *= load(epilogue.scale, column, lanes);
    if (epilogue.shift) value += load(epilogue.shift, column, lanes);
    if (residual) value += load<T>(residual, column, lanes);
    if (epilogue.activation == Activation::relu) value = select(value <= 0, Vec{}, value);
    else if (epilogue.activation == Activation::silu) value /= 1 + exponential(-value);
    store<T>(out, column, value, lanes);
  });
}

LATTICE_INLINE void fetch_destination(const Destination& to, int64_t row) {
  fetch_row(to.out.row(row), to.out.row_bytes());
  if (to.epilogue.residual) fetch_row(to.epilogue.residual.row(row), to.out.row_bytes());
}

// Finish slots `first` to `last`, and fetch those up to `end` that come soon.
inline void finish_slots(const Sums& sums, int first, int last, int end,
                         const Destination& destination) {
  constexpr int kAhead = 8;
  // Copies, which the compiler knows that no store can change.
  const Destination to = destination;
  const Sums from = sums;
  with_type(to.out.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int slot = first; slot < last; ++slot) {
      if (slot + kAhead < end) fetch_destination(to, from.rows[slot + kAhead]);
      float* row = from.at(slot);
      write_row<T>(to, from.rows[slot],
                   [&](int column, auto) LATTICE_LAMBDA { return load(row, column); });
      for (int column = 0; column < from.width; column += kLanes) {
        store(row, column, Vec{});
        asm volatile("");  // Keeps this short loop from becoming a call to memset.
      }
    }
  });
}

inline void finish(const Sums& sums, int count, const Destination& to) {
  finish_slots(sums, sums.first_slot, sums.first_slot + count, sums.first_slot + count, to);
}

}  // namespace lattice::LATTICE_ISA
