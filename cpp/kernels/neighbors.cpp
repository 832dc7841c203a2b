#include "kernels/neighbors.h"

#include <bit>
#include <limits>
#include <numeric>

namespace lattice {
namespace {

constexpr int kLeafSize = 24;
constexpr int64_t kQueriesPerTask = 256;
constexpr double kWorkPerQuery = 4e3;

// Sorts by the value, then by the row.
uint64_t sort_key(int32_t value, int32_t row) {
  return uint64_t{static_cast<uint32_t>(value) ^ 0x80000000u} << 32 | static_cast<uint32_t>(row);
}

int32_t row_of(uint64_t key) { return static_cast<int32_t>(key); }

// The square wraps only in its sign, as the step is under 2^32 either way.
uint64_t squared(int64_t step) { return static_cast<uint64_t>(step) * static_cast<uint64_t>(step); }

template <typename Sum, typename Axes>
Sum to_point(const int32_t* point, const int32_t* cell, Axes axes) {
  Sum sum = 0;
  for (int axis = 0; axis < axes; ++axis) sum += squared(int64_t{point[axis]} - cell[axis]);
  return sum;
}

template <typename Sum, typename Axes>
Sum to_box(const int32_t* box, const int32_t* cell, Axes axes) {
  Sum sum = 0;
  for (int axis = 0; axis < axes; ++axis) {
    sum +=
        squared(int64_t{std::min(std::max(cell[axis], box[axis]), box[axes + axis])} - cell[axis]);
  }
  return sum;
}

template <typename Sum, typename Axes>
Sum to_far_corner(const int32_t* box, const int32_t* cell, Axes axes) {
  Sum sum = 0;
  for (int axis = 0; axis < axes; ++axis) {
    sum +=
        squared(std::max(int64_t{cell[axis]} - box[axis], int64_t{box[axes + axis]} - cell[axis]));
  }
  return sum;
}

}  // namespace

NeighborTree::NeighborTree(const Machine& all, const Rows& rows)
    : axes_(rows.width - 1), row_bits_(std::bit_width(static_cast<uint64_t>(rows.active))) {
  const Machine machine = all.for_work(rows.active * 400.0);
  std::vector<uint64_t> order(rows.active);
  for (int32_t row = 0; row < rows.active; ++row) order[row] = sort_key(rows[row][0], row);
  if (!std::is_sorted(order.begin(), order.end())) std::sort(order.begin(), order.end());
  for (int32_t index = 0; index < rows.active; ++index) {
    const int32_t batch = rows[row_of(order[index])][0];
    if (batches_.empty() || batches_.back() != batch) {
      batches_.push_back(batch);
      nodes_.push_back({index, index, 0, 0});
    }
    nodes_.back().last = index + 1;
  }

  // Splitting at the median bounds the depth whatever the distribution.
  for (size_t begin = 0, end = nodes_.size(); begin < end; begin = end, end = nodes_.size()) {
    for (size_t index = begin; index < end; ++index) {
      const Node node = nodes_[index];
      if (node.last - node.first <= kLeafSize) continue;
      const int32_t middle = node.first + (node.last - node.first) / 2;
      nodes_[index].child = static_cast<int32_t>(nodes_.size());
      nodes_.push_back({node.first, middle, 0, 0});
      nodes_.push_back({middle, node.last, 0, 0});
    }
    boxes_.resize(end * 2 * axes_);
    const int64_t level = end - begin;
    machine.for_ranges(level, ceil_div(level, int64_t{64}), [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index) split(rows, begin + index, order.data());
    });
  }

  points_.resize(rows.active * rows.width);
  int32_t* to = points_.data();
  for (const uint64_t key : order) {
    to = std::copy_n(rows[row_of(key)] + 1, axes_, to);
    *to++ = row_of(key);
  }
}

// Measure a node's box, and halve its points across the widest axis.
void NeighborTree::split(const Rows& rows, int32_t index, uint64_t* order) {
  Node& node = nodes_[index];
  const std::span<uint64_t> keys(order + node.first, order + node.last);
  int32_t* bounds = boxes_.data() + int64_t{index} * 2 * axes_;
  int widest = 0;
  int64_t width = -1;
  for (int axis = 0; axis < axes_; ++axis) {
    int32_t low = std::numeric_limits<int32_t>::max(), high = std::numeric_limits<int32_t>::min();
    for (const uint64_t key : keys) {
      low = std::min(low, rows[row_of(key)][1 + axis]);
      high = std::max(high, rows[row_of(key)][1 + axis]);
    }
    bounds[axis] = low;
    bounds[axes_ + axis] = high;
    if (int64_t{high} - low > width) widest = axis, width = int64_t{high} - low;
  }
  node.lowest_row = row_of(keys[0]);
  for (uint64_t& key : keys) {
    node.lowest_row = std::min(node.lowest_row, row_of(key));
    key = sort_key(rows[row_of(key)][1 + widest], row_of(key));
  }
  if (node.child) std::nth_element(keys.begin(), keys.begin() + keys.size() / 2, keys.end());
}

int32_t NeighborTree::root_of(int32_t batch) const {
  const auto found = std::lower_bound(batches_.begin(), batches_.end(), batch);
  return found != batches_.end() && *found == batch ? found - batches_.begin() : -1;
}

// One query at a time. A key is a squared distance with a row in its low bits, so that one
// comparison also settles ties, and a box's key is below those of all its points.
template <typename Key, typename Axes>
class NeighborTree::Search {
 public:
  Search(const NeighborTree& tree, Axes axes) : tree_(tree), axes_(axes), bits_(tree.row_bits_) {}

  // The points within reach, though it may stop once it has counted `limit` of them.
  int32_t count(int32_t index, const int32_t* cell, Key reach, int32_t limit) const {
    const Node& node = tree_.nodes_[index];
    if (limit <= 0 || to_box<Key>(tree_.box(index), cell, axes_) > reach) return 0;
    if (to_far_corner<Key>(tree_.box(index), cell, axes_) <= reach) return node.last - node.first;
    int32_t found = 0;
    if (node.child) {
      found = count(node.child, cell, reach, limit);
      return found + count(node.child + 1, cell, reach, limit - found);
    }
    for (int32_t at = node.first; at < node.last; ++at) {
      found += to_point<Key>(tree_.point(at), cell, axes_) <= reach;
    }
    return found;
  }

  void nearest(int32_t root, const int32_t* cell, Key reach, int32_t size, int32_t* rows,
               float* distances) {
    const Key row_mask = (Key{1} << bits_) - 1;
    cell_ = cell;
    heap_.assign(size, reach << bits_ | row_mask);
    visit(root);
    for (int32_t rank = size - 1; rank >= 0; --rank) {
      rows[rank] = static_cast<int32_t>(heap_[0] & row_mask);
      distances[rank] = static_cast<float>(heap_[0] >> bits_);
      replace_worst(heap_[rank], rank);
    }
  }

 private:
  void visit(int32_t index) {
    const Node& node = tree_.nodes_[index];
    if (!node.child) return scan(node);
    const Key keys[2] = {key_of(node.child), key_of(node.child + 1)};
    const int nearer = keys[1] < keys[0];
    if (keys[nearer] < heap_[0]) visit(node.child + nearer);
    if (keys[!nearer] < heap_[0]) visit(node.child + !nearer);
  }

  Key key_of(int32_t node) const {
    return to_box<Key>(tree_.box(node), cell_, axes_) << bits_ | tree_.nodes_[node].lowest_row;
  }

  void scan(const Node& leaf) {
    // Listing the candidates first spares most points an unpredictable branch.
    Key candidates[kLeafSize];
    int count = 0;
    const Key worst = heap_[0];
    const int32_t* point = tree_.point(leaf.first);
    for (int32_t at = leaf.first; at < leaf.last; ++at, point += axes_ + 1) {
      candidates[count] = to_point<Key>(point, cell_, axes_) << bits_ | point[axes_];
      count += candidates[count] < worst;
    }
    for (int at = 0; at < count; ++at) {
      if (candidates[at] < heap_[0]) replace_worst(candidates[at], heap_.size());
    }
  }

  // In the max-heap of the first `size` keys.
  void replace_worst(Key key, size_t size) {
    Key* heap = heap_.data();
    size_t hole = 0;
    for (size_t child = 1; child < size; child = 2 * hole + 1) {
      child += heap[child] < heap[std::min(child + 1, size - 1)];
      if (heap[child] <= key) break;
      heap[hole] = heap[child];
      hole = child;
    }
    heap[hole] = key;
  }

  const NeighborTree& tree_;
  const Axes axes_;
  const int bits_;
  const int32_t* cell_ = nullptr;
  std::vector<Key> heap_;
};

// Call answer(search, query, root, reach) for each active query whose batch item has points.
template <typename Answer>
void NeighborTree::for_queries(const Machine& machine, const Rows& queries, Distance reach,
                               const Answer& answer) const {
  // If there are as many queries as points they are probably the points, and in the tree's order
  // each finds its nodes in the cache. If not, that order is as good as any other.
  const bool by_tree = queries.active * queries.width == static_cast<int64_t>(points_.size());
  const auto run = [&](auto axes, int64_t first, int64_t last) {
    Search<uint64_t, decltype(axes)> narrow(*this, axes);
    Search<Distance, decltype(axes)> wide(*this, axes);
    for (int64_t index = first; index < last; ++index) {
      const int32_t query = by_tree ? point(index)[axes_] : static_cast<int32_t>(index);
      const int32_t root = root_of(queries[query][0]);
      if (root < 0) continue;
      const Distance farthest = to_far_corner<Distance>(box(root), queries[query] + 1, axes);
      if (farthest >> (64 - row_bits_)) answer(wide, query, root, std::min(reach, farthest));
      else answer(narrow, query, root, std::min(reach, farthest));
    }
  };
  const auto task = [&](int64_t first, int64_t last) {
    if (axes_ == 3) run(std::integral_constant<int, 3>{}, first, last);
    else run(axes_, first, last);
  };
  machine.for_work(queries.active * kWorkPerQuery)
      .for_ranges(queries.active, kQueriesPerTask, task);
}

void NeighborTree::count(const Machine& machine, const Rows& queries, Distance reach, int32_t limit,
                         int32_t* counts) const {
  std::fill_n(counts, queries.count, 0);
  for_queries(machine, queries, reach, [&](auto& search, int32_t query, int32_t root, Distance to) {
    counts[query] = std::min(search.count(root, queries[query] + 1, to, limit), limit);
  });
}

void NeighborTree::nearest(const Machine& machine, const Rows& queries, Distance reach,
                           const int32_t* offsets, const NeighborList& list) const {
  for_queries(machine, queries, reach, [&](auto& search, int32_t query, int32_t root, Distance to) {
    const int32_t start = offsets[query], size = offsets[query + 1] - start;
    if (!size) return;
    search.nearest(root, queries[query] + 1, to, size, list.source_rows + start,
                   list.distances + start);
    std::fill_n(list.query_rows + start, size, query);
    std::iota(list.ranks + start, list.ranks + start + size, 0);
  });
}

}  // namespace lattice
