// Attention within groups of rows, and its gradient. No more than a tile of scores ever exists.
#pragma once

#include "kernels/machine.h"

namespace lattice {

// The queries of each group attend to its keys. A row is a query at most once, and a key any number
// of times. No entry is skipped. Head h has the h-th run of each matrix's columns.
struct Attention {
  Matrix queries;
  Matrix keys;
  Matrix values;
  Segments query_groups;
  Segments key_groups;
  Scoring scoring;
};

// `log_totals` gets, for each query and head, log2 of the sum of exp(score). It and `out` are zero
// for a row that meets no key.
void attend(const Machine&, const Attention&, const Matrix& out, float* log_totals);

struct AttentionGradients {
  Matrix queries;
  // These two have a row for each entry of the key groups. Rows past the last group are not
  // written.
  Matrix keys;
  Matrix values;
  float* table;  // Null if there is no table.
};

// `out` and `log_totals` are the results of `attend`.
void attend_gradient(const Machine&, const Attention&, const Matrix& out, const float* log_totals,
                     const Matrix& cotangent, const AttentionGradients&);

}  // namespace lattice
