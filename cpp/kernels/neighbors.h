// Exact nearest neighbours among integer rows, by a k-d tree for each batch item.
#pragma once

#include <vector>

#include "kernels/rows.h"

namespace lattice {

// A squared distance between int32 cells needs more than 64 bits.
using Distance = unsigned __int128;

// One value of each for every neighbour of every query.
struct NeighborList {
  int32_t* query_rows;
  int32_t* source_rows;
  int32_t* ranks;
  float* distances;
};

class NeighborTree {
 public:
  NeighborTree(const Machine&, const Rows&);

  // How many rows lie within the squared distance `reach` of each query, up to `limit`.
  void count(const Machine&, const Rows& queries, Distance reach, int32_t limit,
             int32_t* counts) const;

  // Entries offsets[q] to offsets[q + 1] receive query q's nearest rows, by distance and then by
  // row. At least that many must lie within `reach`.
  void nearest(const Machine&, const Rows& queries, Distance reach, const int32_t* offsets,
               const NeighborList&) const;

 private:
  // Points `first` to `last`. Its halves are nodes `child` and `child + 1`; a leaf has child 0.
  struct Node {
    int32_t first, last, child, lowest_row;
  };
  template <typename Key, typename Axes>
  class Search;

  void split(const Rows&, int32_t node, uint64_t* order);
  int32_t root_of(int32_t batch) const;
  template <typename Answer>
  void for_queries(const Machine&, const Rows& queries, Distance reach, const Answer&) const;

  const int32_t* box(int32_t node) const { return boxes_.data() + int64_t{node} * 2 * axes_; }
  const int32_t* point(int64_t index) const { return points_.data() + index * (axes_ + 1); }

  int axes_;
  int row_bits_;
  // The batch indices, ascending. The tree of batches_[i] has its root at node i.
  std::vector<int32_t> batches_;
  std::vector<Node> nodes_;
  // Each node's lowest cell, then its highest.
  std::vector<int32_t> boxes_;
  // Each point's cell, then its row.
  std::vector<int32_t> points_;
};

}  // namespace lattice
