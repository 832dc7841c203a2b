// Writing finished rows: scale, shift, residual and activation.
#pragma once

#include "kernels/simd/curves.h"

namespace lattice::LATTICE_ISA {

LATTICE_INLINE Vec activated(Vec value, Activation activation) {
  if (activation == Activation::relu) return select(value <= 0, Vec{}, value);
  return activation == Activation::silu ? value / (1 + exponential(-value)) : value;
}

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
    store<T>(out, column, activated(value, epilogue.activation), lanes);
  });
}

// Finish a few slots, `first` to `last`, and fetch those up to `end` that come soon. Going down
// each vector of columns keeps its scale and shift in registers.
template <typename T>
void finish_slots(const Sums& sums, int first, int last, int end, const Destination& to) {
  constexpr int kAhead = 16;
  // Copies, which the compiler knows that no store can change.
  const int32_t* const rows = sums.rows;
  const int width = sums.width;
  const Matrix out = to.out, residual = to.epilogue.residual;
  const Activation activation = to.epilogue.activation;
  for_vectors(out.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
    // Multiplying by 1 and adding -0 change no value.
    const Vec scale = to.epilogue.scale ? load(to.epilogue.scale, column, lanes) : splat(1);
    const Vec shift = to.epilogue.shift ? load(to.epilogue.shift, column, lanes) : -Vec{};
    float* sum = sums.at(first) + column;
    for (int slot = first; slot < last; ++slot) {
      const int64_t row = rows[slot], soon = rows[lesser(slot + kAhead, end - 1)];
      fetch(out.row(soon) + column * sizeof(T));
      Vec value = load(sum, 0) * scale + shift;
      store(sum, 0, Vec{});
      sum += width;
      if (residual) {
        fetch(residual.row(soon) + column * sizeof(T));
        value += load<T>(residual.row(row), column, lanes);
      }
      store<T>(out.row(row), column, activated(value, activation), lanes);
    }
  });
  for (int column = round_up(out.columns, kLanes); column < width; column += kLanes) {
    for (int slot = first; slot < last; ++slot) store(sums.at(slot), column, Vec{});
  }
}

inline void finish(const Sums& sums, int count, const Destination& to) {
  constexpr int kRows = 8;
  const int end = sums.first_slot + count;
  with_type(to.out.dtype, [&]<typename T>(T) {
    for (int slot = sums.first_slot; slot < end; slot += kRows) {
      finish_slots<T>(sums, slot, lesser(slot + kRows, end), end, to);
    }
  });
}

}  // namespace lattice::LATTICE_ISA
