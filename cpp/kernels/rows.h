// Integer rows: finding, numbering, grouping and sorting them.
#pragma once

#include <span>
#include <vector>

#include "kernels/machine.h"
#include "kernels/memory.h"

namespace lattice {

// `count` rows of `width` values, of which the first `active` take part.
struct Rows {
  const int32_t* data;
  int64_t count;
  int width;
  int64_t active;

  const int32_t* operator[](int64_t index) const { return data + index * width; }
};

// A hash table of row numbers. It holds no copy of the rows, so each call is given them again.
class RowTable {
 public:
  // Enters the active rows where `mask`, if given, is set. If `first_equal` is given, it receives
  // for each of those the first row that equals it.
  RowTable(const Machine&, const Rows&, const bool* mask = nullptr, int32_t* first_equal = nullptr);

  // The first row equal to `query`, or -1.
  int32_t find(const Rows&, const int32_t* query) const;
  void find_all(const Machine&, const Rows&, const Rows& queries, int32_t* found) const;
  int64_t distinct() const { return distinct_; }

 private:
  struct Slot {
    uint32_t hash;
    int32_t row;
  };
  Slot& probe(const Rows&, const int32_t* query, uint32_t hash) const;
  size_t home(uint32_t hash) const { return hash * uint64_t{size_} >> 32; }

  size_t size_;
  Buffer<Slot> slots_;
  int64_t distinct_ = 0;
};

// Number the distinct rows in first-seen order, and return how many there are. `first_rows` is 0
// past that, and `inverse` is -1 for rows that take no part.
int32_t unique_rows(const Machine&, const Rows&, const bool* mask, int32_t* first_rows,
                    int32_t* inverse);

// The distinct cells floor(row / stride), each row's cell, and its place in it. The first column is
// the batch, which has no stride. Returns the number of cells.
int32_t coarsen(const Machine&, const Rows&, std::span<const int32_t> stride, int32_t* cells,
                int32_t* parents, int32_t* taps);

// A stable counting sort of positions. Keys outside 0..groups-1 are dropped, and leave -1 at the
// end.
void group_by(std::span<const int32_t> keys, int64_t groups, int32_t* offsets, int32_t* order);

// A box of integer cells, numbered in lexicographic order.
struct Frame {
  std::vector<int64_t> low, high;

  // How far a step along each axis moves a cell's number; empty if the numbers need over 62 bits.
  std::vector<int64_t> steps() const;
};

// The active rows in lexicographic order, then the others. Rows that spread too far for a Frame to
// number them stay in their own order.
struct SortedRows {
  SortedRows(const Machine&, const Rows&);

  std::shared_ptr<Buffer<int32_t>> order;
  Frame bounds;
  bool is_sorted = false;
  int64_t distinct = 0;
};

// keys[i] = origin + the dot product of steps and rows[order[i]], for the active rows. The terms
// may wrap, so long as the sum fits. Without `order` the rows keep theirs.
void number_rows(const Machine&, const Rows&, const int32_t* order, std::span<const int64_t> steps,
                 uint64_t origin, int64_t* keys);

// The `origin` that gives a frame's lowest cell the number 0.
uint64_t origin_of(const Frame&, std::span<const int64_t> steps);

// Call body(width), with a constant for three-dimensional rows so that its loops unroll.
template <typename Body>
void with_width(int width, const Body& body) {
  if (width == 4) body(std::integral_constant<int, 4>{});
  else body(width);
}

}  // namespace lattice
