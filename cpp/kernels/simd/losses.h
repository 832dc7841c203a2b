// Cross-entropy and its gradients, a row at a time.
#pragma once

#include "kernels/simd/curves.h"

namespace lattice::LATTICE_ISA {

template <typename T>
LATTICE_INLINE void row_loss(const LossTerms& terms, int64_t row) {
  const int classes = terms.logits.columns;
  const auto logit = [&](int column, int lanes)
                         LATTICE_LAMBDA { return load<T>(terms.logits.row(row), column, lanes); };
  const auto share = [&](int column, int lanes) LATTICE_LAMBDA {
    if (terms.shares) return load(terms.shares.row(row), column, lanes);
    return select(lane_numbers() + column == terms.labels[row], splat(1), Vec{});
  };
  const float largest = fold_row(classes, -__builtin_inff(), logit,
                                 [](auto a, auto b) LATTICE_LAMBDA { return a < b ? b : a; });
  const auto odds = [&](int column, int lanes) LATTICE_LAMBDA {
    const Vec gap = logit(column, lanes) - largest;
    return select(gap == gap, exponential(gap), gap);
  };
  const float total = row_sum(classes, odds);
  const float log_total = terms.cotangent && !terms.shares ? 0 : __builtin_logf(total);
  const auto surprise = [&](int column, int lanes)
                            LATTICE_LAMBDA { return log_total - (logit(column, lanes) - largest); };

  // A class with no share adds nothing, even if its logit is not finite.
  if (!terms.cotangent) {
    terms.losses[row] = row_sum(classes, [&](int column, int lanes) LATTICE_LAMBDA {
      const Vec weight = share(column, lanes);
      return select(weight == 0, Vec{}, weight * surprise(column, lanes));
    });
    return;
  }
  const float factor = terms.cotangent[row];
  const float mass = terms.shares ? row_sum(classes, share) : terms.labels[row] >= 0;
  for_vectors(classes, [&](int column, auto lanes) LATTICE_LAMBDA {
    const Vec expected = mass == 0 ? Vec{} : odds(column, lanes) * (mass / total);
    if (terms.shares)
      store(terms.of_shares.row(row), column, surprise(column, lanes) * factor, lanes);
    store<T>(terms.of_logits.row(row), column, (expected - share(column, lanes)) * factor, lanes);
  });
}

inline void cross_entropy(RowSet rows, const LossTerms& operands) {
  const LossTerms terms = operands;
  with_type(terms.logits.dtype, [&]<typename T>(T) LATTICE_LAMBDA {
    const auto write = [&](int64_t row) LATTICE_LAMBDA { row_loss<T>(terms, row); };
    for_rows(rows, write, terms.logits, terms.shares, terms.of_logits);
  });
}

}  // namespace lattice::LATTICE_ISA
