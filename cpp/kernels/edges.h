// Listing the entries of a neighbour table that are not -1.
#pragma once

#include "kernels/rows.h"

namespace lattice {

// Each row's number of entries.
void count_entries(const Machine&, const Rows& table, int32_t* counts);

// The row, column and value of each entry, in order. `offsets` is the running sum of the counts.
void list_entries(const Machine&, const Rows& table, const int32_t* offsets, int32_t* rows,
                  int32_t* columns, int32_t* values);

}  // namespace lattice
