// Activation functions and their slopes.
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

struct CurvePoint {
  Vec value;
  Vec slope;
};

LATTICE_INLINE CurvePoint sigmoid(Vec x) {
  const Vec small = exponential(select(x < 0, x, -x)), large = 1 / (1 + small);
  const Vec value = select(x < 0, small * large, large);
  return {select(x == x, value, x), select(x == x, small * large * large, x)};
}

// x * sigmoid(gate), where the gate is a function of x with the given slope.
LATTICE_INLINE CurvePoint gated_by(Vec x, Vec gate, Vec gate_slope) {
  const CurvePoint open = sigmoid(gate);
  return {x * open.value, open.value + x * open.slope * gate_slope};
}

// The normal distribution's tail is from Abramowitz and Stegun, formula 26.2.17.
LATTICE_INLINE CurvePoint gelu(Vec x) {
  constexpr float kTerms[] = {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0};
  const Vec t = 1 / multiply_add(select(x < 0, -x, x), splat(0.2316419f), splat(1));
  Vec series = splat(1.330274429f);
  LATTICE_UNROLL
  for (float term : kTerms) series = multiply_add(series, t, splat(term));
  const Vec density = exponential(-0.5f * x * x) * 0.39894228f;
  const Vec below = select(x < 0, density * series, 1 - density * series);
  return {x * below, multiply_add(x, density, below)};
}

LATTICE_INLINE CurvePoint point_on(Curve curve, float parameter, Vec x) {
  if (curve == Curve::sigmoid) return sigmoid(x);
  if (curve == Curve::gelu) return gelu(x);
  if (curve == Curve::leaky_relu) {
    const Vec slope = select(x >= 0, splat(1), splat(parameter));
    return {x * slope, slope};
  }
  // (1 + tanh(u)) / 2 is sigmoid(2u).
  const float linear = curve == Curve::gated ? parameter : 1.59576912f;
  const Vec bend = curve == Curve::gated ? Vec{} : x * x * (1.59576912f * 0.044715f);
  return gated_by(x, x * (linear + bend), linear + 3 * bend);
}

inline void apply_curve(RowSet rows, const CurveTerms& operands) {
  const CurveTerms terms = operands;
  with_type(terms.out.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto apply = [&](int64_t row) LATTICE_LAMBDA {
      for (int column = 0; column < terms.out.columns; column += kLanes) {
        const int lanes = lesser(kLanes, terms.out.columns - column);
        const Vec x = load<T>(terms.values.row(row), column, lanes);
        auto [value, slope] = point_on(terms.curve, terms.parameter, x);
        if (terms.cotangent) value = slope * load<T>(terms.cotangent.row(row), column, lanes);
        store<T>(terms.out.row(row), column, value, lanes);
      }
    };
    for_rows(rows, apply, terms.values, terms.cotangent, terms.out);
  });
}

}  // namespace lattice::LATTICE_ISA
