// Exact nearest neighbours among int32 rows, one thread per query.
//
// A point has WIDTH columns: its batch, its cell and its row number. Points are sorted along the
// Morton curve and cut into leaves of LEAF. Node 1 is the root of a complete binary tree, node n has
// the children 2n and 2n + 1, and the leaves start at node `n_leaves`. A node's box is the lowest
// value of each column, then the complement of the highest.
//
// No cloud makes a thread run long: it gives up on its query rather than read or write more than
// `allowance` words, and the host sees to those that are left.
#include "common.h"

// A squared distance and a row, as one number: `high` is the distance without its lowest 32 bits,
// and `low` is those bits and then the row. So one comparison also settles ties.
struct Key {
  ulong high;
  ulong low;
};

METAL_FUNC bool precedes(Key a, Key b) {
  return a.high < b.high || (a.high == b.high && a.low < b.low);
}

METAL_FUNC Key last_key() { return Key{~ulong(0), ~ulong(0)}; }

// Follows every row within the distance whose three words are given, highest first.
METAL_FUNC Key reach_key(int high, int middle, int low) {
  return Key{ulong(uint(high)) << 32 | ulong(uint(middle)), ulong(uint(low)) << 32 | 0xffffffffu};
}

METAL_FUNC uint gap(int a, int b) { return uint(max(a, b)) - uint(min(a, b)); }

METAL_FUNC void add_square(thread Key& sums, uint step) {
  const ulong square = ulong(step) * ulong(step);
  sums.high += square >> 32;
  sums.low += square & 0xffffffffu;
}

METAL_FUNC Key with_row(Key sums, int row) {
  return Key{sums.high + (sums.low >> 32), sums.low << 32 | ulong(uint(row))};
}

// Rounded once: where the lowest word is dropped, it leaves a sticky bit.
METAL_FUNC float distance_of(Key key) {
  const ulong rest = key.low >> 32;
  if (key.high >> 32 == 0) return float(key.high << 32 | rest);
  return float(key.high | ulong(rest != 0)) * 4294967296.0f;
}

template <int WIDTH>
METAL_FUNC Key point_key(const device int* point, const thread int* query) {
  if (point[0] != query[0]) return last_key();
  Key sums = Key{0, 0};
  UNROLL for (int axis = 1; axis < WIDTH - 1; ++axis) add_square(sums, gap(point[axis], query[axis]));
  return with_row(sums, point[WIDTH - 1]);
}

// No point of the box precedes this key.
template <int WIDTH>
METAL_FUNC Key near_key(const device int* box, const thread int* query) {
  if (query[0] < box[0] || query[0] > ~box[WIDTH]) return last_key();
  Key sums = Key{0, 0};
  UNROLL for (int axis = 1; axis < WIDTH - 1; ++axis) {
    add_square(sums, gap(min(max(query[axis], box[axis]), ~box[WIDTH + axis]), query[axis]));
  }
  return with_row(sums, box[WIDTH - 1]);
}

// No point of the box is farther than this key.
template <int WIDTH>
METAL_FUNC Key far_key(const device int* box, const thread int* query) {
  if (query[0] != box[0] || query[0] != ~box[WIDTH]) return last_key();
  Key sums = Key{0, 0};
  UNROLL for (int axis = 1; axis < WIDTH - 1; ++axis) {
    add_square(sums, max(gap(box[axis], query[axis]), gap(~box[WIDTH + axis], query[axis])));
  }
  return with_row(sums, 0);
}

METAL_FUNC Key key_at(const device ulong* heap, int index) {
  return Key{heap[offset_of(index, 2, 0)], heap[offset_of(index, 2, 1)]};
}

METAL_FUNC void put_key(device ulong* heap, int index, Key key) {
  heap[offset_of(index, 2, 0)] = key.high;
  heap[offset_of(index, 2, 1)] = key.low;
}

// In the max-heap of the first `size` keys.
METAL_FUNC void replace_worst(device ulong* heap, int size, Key key) {
  int hole = 0;
  while (hole < size / 2) {
    int child = 2 * hole + 1;
    if (child + 1 < size && precedes(key_at(heap, child), key_at(heap, child + 1))) ++child;
    const Key larger = key_at(heap, child);
    if (!precedes(key, larger)) break;
    put_key(heap, hole, larger);
    hole = child;
  }
  put_key(heap, hole, key);
}

// `queries` are points too, in their own Morton order, so that a SIMD group walks together. Both
// walks meet a node at most once, and their stack holds at most one node of each level, and one more.
// A thread that gives up counts -1.
KERNEL(count_neighbors,
       inputs(points, boxes, queries, active),
       sizes(n_leaves, reach_high, reach_middle, reach_low, allowance, limit),
       outputs(counts)) {
  const int index = thread_position_in_grid.x, n_points = active[0];
  int query[WIDTH];
  UNROLL for (int axis = 0; axis < WIDTH; ++axis) query[axis] = queries[offset_of(index, WIDTH, axis)];
  const Key reach = reach_key(reach_high, reach_middle, reach_low);
  int stack[32];
  int depth = query[WIDTH - 1] < active[1] ? 1 : 0, count = 0;
  stack[0] = 1;
  int left = allowance - 2 * WIDTH - 16;
  while (depth > 0 && count < limit) {
    if (left < (4 + LEAF) * WIDTH) {
      count = -1;
      break;
    }
    left -= 4 * WIDTH;
    const int node = stack[--depth];
    const device int* box = boxes + offset_of(node, 2 * WIDTH, 0);
    if (!precedes(near_key<WIDTH>(box, query), reach)) continue;
    const int levels = clz(uint(node)) - clz(uint(n_leaves));
    const int first = ((node << levels) - n_leaves) * LEAF;
    const int last = min(first + (LEAF << levels), n_points);
    if (precedes(far_key<WIDTH>(box, query), reach)) {
      count += max(last - first, 0);
    } else if (levels == 0) {
      left -= LEAF * WIDTH;
      for (int at = first; at < last; ++at) {
        count += int(precedes(point_key<WIDTH>(points + offset_of(at, WIDTH, 0), query), reach));
      }
    } else {
      stack[depth++] = 2 * node + 1;
      stack[depth++] = 2 * node;
    }
  }
  counts[index] = min(count, limit);
}

// Each query keeps its best keys in a heap in its own part of `heaps`, so any number fits. Its
// neighbours go to the same places of the other outputs, unless it gives up.
KERNEL(nearest_neighbors,
       inputs(points, boxes, queries, active, starts, ends),
       sizes(n_leaves, reach_high, reach_middle, reach_low, allowance),
       outputs(query_rows, source_rows, ranks, distances, gave_up, heaps)) {
  const int index = thread_position_in_grid.x, n_points = active[0];
  int query[WIDTH];
  UNROLL for (int axis = 0; axis < WIDTH; ++axis) query[axis] = queries[offset_of(index, WIDTH, axis)];
  const int row = query[WIDTH - 1], start = starts[index], size = ends[index] - start;
  // The most words that replace_worst moves. Filling and emptying the heap are paid for at once.
  const int sifting = 6 * (32 - int(clz(uint(size)))) + 4;
  int left = allowance - 2 * WIDTH - 16;
  const bool fits = size <= left / (sifting + 8);
  gave_up[index] = int(!fits);
  if (size <= 0 || !fits) return;
  left -= size * (sifting + 8);
  device ulong* heap = heaps + offset_of(start, 2, 0);
  Key worst = reach_key(reach_high, reach_middle, reach_low);
  for (int rank = 0; rank < size; ++rank) put_key(heap, rank, worst);

  int stack[32];
  int depth = 1;
  stack[0] = 1;
  while (depth > 0) {
    if (left < 2 * WIDTH + LEAF * (WIDTH + sifting)) {
      gave_up[index] = 1;
      return;
    }
    left -= 2 * WIDTH;
    const int node = stack[--depth];
    if (!precedes(near_key<WIDTH>(boxes + offset_of(node, 2 * WIDTH, 0), query), worst)) continue;
    if (node < n_leaves) {
      left -= 4 * WIDTH;
      const device int* child = boxes + offset_of(2 * node, 2 * WIDTH, 0);
      const int nearer =
          int(precedes(near_key<WIDTH>(child + 2 * WIDTH, query), near_key<WIDTH>(child, query)));
      stack[depth++] = 2 * node + 1 - nearer;
      stack[depth++] = 2 * node + nearer;
      continue;
    }
    const int first = (node - n_leaves) * LEAF, last = min(first + LEAF, n_points);
    left -= LEAF * WIDTH;
    for (int at = first; at < last; ++at) {
      const Key key = point_key<WIDTH>(points + offset_of(at, WIDTH, 0), query);
      if (!precedes(key, worst)) continue;
      left -= sifting;
      replace_worst(heap, size, key);
      worst = key_at(heap, 0);
    }
  }

  for (int rank = size - 1; rank >= 0; --rank) {
    const Key key = key_at(heap, 0);
    query_rows[start + rank] = row;
    source_rows[start + rank] = int(uint(key.low));
    ranks[start + rank] = rank;
    distances[start + rank] = distance_of(key);
    replace_worst(heap, rank, key_at(heap, rank));
  }
}
