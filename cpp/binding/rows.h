// Integer rows as operands.
#pragma once

#include "binding/primitive.h"
#include "kernels/rows.h"

namespace lattice::binding {

inline Output integers(int length) { return {{length}, mx::int32}; }

inline Rows all_rows(Call& call, int index) {
  const mx::Shape& shape = call.inputs[index].shape;
  return {call.input<int32_t>(index), shape[0], shape[1], shape[0]};
}

// The rows at `index`, whose count of active rows, if they have one, is the next input.
inline Rows counted_rows(Call& call, int index) {
  Rows rows = all_rows(call, index);
  if (const int32_t* count = call.input<int32_t>(index + 1)) {
    rows.active = std::clamp<int64_t>(*count, 0, rows.count);
  }
  return rows;
}

}  // namespace lattice::binding
