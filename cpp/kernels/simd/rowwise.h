// Loops that treat each row alike: the epilogue, and the passes of a normalisation.
#pragma once

#include "kernels/simd/vector.h"

namespace lattice::LATTICE_ISA {

// e^x within two units in the last place; 0 below -87 and infinite from 88.4.
LATTICE_INLINE Vec exponential(Vec x) {
  const Vec bounded = select(x > 88.5f, splat(88.5f), select(x > -88.0f, x, splat(-88.0f)));
  // Adding 1.5 * 2^23 rounds to a whole number, which is then the bottom of the word.
  const Vec shifted = multiply_add(bounded, splat(1.44269504f), splat(0x1.8p23f + 127));
  const Vec power = shifted - (0x1.8p23f + 127);
  Vec rest = multiply_add(power, splat(-0.693359375f), bounded);
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};
  Vec series = splat(1 / 5040.f);
  LATTICE_UNROLL
  for (float coefficient : kTaylor) series = multiply_add(series, rest, splat(coefficient));
  return series * (Vec)((Words)shifted << 23);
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
      write_row<T>(to, from.rows[slot], [&](int column, auto) LATTICE_LAMBDA {
        return load(row, column);
      });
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

inline void affine(const Matrix& matrix, const float* center, const Destination& destination) {
  const Destination to = destination;
  const Matrix values = matrix;
  with_type(values.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t row = 0; row < values.rows; ++row) {
      write_row<T>(to, row, [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = load<T>(values.row(row), column, lanes);
        return center ? value - load(center, column, lanes) : value;
      });
    }
  });
}

template <typename T>
LATTICE_INLINE Vec gated(const ChannelTerms& terms, int64_t row, int column, int lanes) {
  const Vec value = load<T>(terms.cotangent.row(row), column, lanes);
  return terms.gate ? select(load<T>(terms.gate.row(row), column, lanes) > 0, value, Vec{}) : value;
}

template <typename T>
LATTICE_INLINE Vec centered(const ChannelTerms& terms, int64_t row, int column, int lanes) {
  const Vec value = load<T>(terms.values.row(row), column, lanes);
  return terms.center ? value - load(terms.center, column, lanes) : value;
}

inline void combine(const ChannelTerms& operands, const Matrix& result) {
  const ChannelTerms terms = operands;
  const Matrix out = result;
  with_type(out.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t row = 0; row < out.rows; ++row) {
      for_vectors(out.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        Vec value = gated<T>(terms, row, column, lanes);
        if (terms.scale) value *= load(terms.scale, column, lanes);
        if (terms.values) {
          value += centered<T>(terms, row, column, lanes) * load(terms.slope, column, lanes);
          value += load(terms.shift, column, lanes);
        }
        store<T>(out.row(row), column, value, lanes);
      });
    }
  });
}

inline void sum_channels(const ChannelTerms& operands, float* first, float* second) {
  const ChannelTerms terms = operands;
  const Matrix shape = terms.cotangent ? terms.cotangent : terms.values;
  with_type(shape.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    for (int64_t row = 0; row < shape.rows; ++row) {
      for_vectors(shape.columns, [&](int column, auto lanes) LATTICE_LAMBDA {
        const Vec value = terms.values ? centered<T>(terms, row, column, lanes) : Vec{};
        const Vec factor = terms.cotangent ? gated<T>(terms, row, column, lanes) : value;
        store(first, column, load(first, column) + factor);
        if (terms.values) store(second, column, multiply_add(factor, value, load(second, column)));
      });
    }
  });
}

}  // namespace lattice::LATTICE_ISA
