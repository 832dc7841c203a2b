#include <bit>
#include <limits>
#include <mutex>
#include <numeric>
#include <utility>

#include "kernels/rows.h"

namespace lattice {
namespace {

constexpr int64_t kRowsPerTask = 8192;
constexpr int kDigitBits = 11;

Frame bounds_of(const Machine& machine, const Rows& rows) {
  using Limits = std::numeric_limits<int32_t>;
  Frame frame{std::vector<int64_t>(rows.width, Limits::max()),
              std::vector<int64_t>(rows.width, Limits::min())};
  std::mutex mutex;
  machine.for_ranges(rows.active, kRowsPerTask, [&](int64_t first, int64_t last) {
    for (int axis = 0; axis < rows.width; ++axis) {
      int32_t low = Limits::max(), high = Limits::min();
      for (int64_t row = first; row < last; ++row) {
        low = std::min(low, rows[row][axis]);
        high = std::max(high, rows[row][axis]);
      }
      std::lock_guard lock(mutex);
      frame.low[axis] = std::min<int64_t>(frame.low[axis], low);
      frame.high[axis] = std::max<int64_t>(frame.high[axis], high);
    }
  });
  return frame;
}

// A stable sort by bits `low` to `high` of key_of(item). Returns the buffer that holds the result.
template <typename Item, typename KeyOf>
Item* radix_sort(const Machine& machine, Item* items, Item* spare, int64_t count, int low, int high,
                 const KeyOf& key_of) {
  if (high <= low) return items;
  const int passes = ceil_div(high - low, count < 4096 ? 8 : kDigitBits);
  const int bits = ceil_div(high - low, passes);
  const int64_t digits = int64_t{1} << bits;
  const int64_t grain = std::max(2 * kRowsPerTask, ceil_div(count, machine.threads));
  const int64_t shares = ceil_div(count, grain);
  std::vector<uint32_t> places(shares * digits);
  for (int shift = low; shift < high; shift += bits) {
    const auto digit_of = [=](const Item& item) { return key_of(item) >> shift & (digits - 1); };
    machine.for_ranges(count, grain, [&](int64_t first, int64_t last) {
      uint32_t* counts = &places[first / grain * digits];
      std::fill_n(counts, digits, 0);
      for (int64_t at = first; at < last; ++at) ++counts[digit_of(items[at])];
    });
    uint32_t total = 0;
    for (int64_t digit = 0; digit < digits; ++digit) {
      for (int64_t share = 0; share < shares; ++share) {
        total += std::exchange(places[share * digits + digit], total);
      }
    }
    machine.for_ranges(count, grain, [&, from = items, to = spare](int64_t first, int64_t last) {
      uint32_t* next = &places[first / grain * digits];
      for (int64_t at = first; at < last; ++at) to[next[digit_of(from[at])]++] = from[at];
    });
    std::swap(items, spare);
  }
  return items;
}

// Sort the row numbers by their keys into `order`, and count the distinct keys.
int64_t sort_by_keys(const Machine& machine, int64_t* keys, int64_t* spare, int64_t count,
                     int key_bits, int32_t* order) {
  int64_t distinct = 1;
  const int row_bits = std::bit_width(static_cast<uint64_t>(count));
  if (key_bits + row_bits > 63) {
    const Buffer<int32_t> other(count);
    std::iota(order, order + count, 0);
    const int32_t* sorted = radix_sort(machine, order, other.data(), count, 0, key_bits,
                                       [=](int32_t row) { return keys[row]; });
    for (int64_t at = 1; at < count; ++at) distinct += keys[sorted[at]] != keys[sorted[at - 1]];
    if (sorted != order) std::copy_n(sorted, count, order);
    return distinct;
  }
  // The row number rides in the key's low bits.
  for (int64_t row = 0; row < count; ++row) keys[row] = keys[row] << row_bits | row;
  if (!std::is_sorted(keys, keys + count)) {
    keys = radix_sort(machine, keys, spare, count, row_bits, row_bits + key_bits,
                      [](int64_t key) { return key; });
  }
  const int64_t row_mask = (int64_t{1} << row_bits) - 1;
  for (int64_t at = 0; at < count; ++at) order[at] = static_cast<int32_t>(keys[at] & row_mask);
  for (int64_t at = 1; at < count; ++at) distinct += (keys[at] ^ keys[at - 1]) > row_mask;
  return distinct;
}

}  // namespace

std::vector<int64_t> Frame::steps() const {
  std::vector<int64_t> steps(low.size());
  int64_t cells = 1;
  for (size_t axis = low.size(); axis-- > 0;) {
    steps[axis] = cells;
    int64_t reach;
    if (__builtin_sub_overflow(high[axis], low[axis], &reach) || reach >> 62 ||
        __builtin_mul_overflow(cells, reach + 1, &cells) || cells >> 62) {
      return {};
    }
  }
  return steps;
}

uint64_t origin_of(const Frame& frame, std::span<const int64_t> steps) {
  uint64_t origin = 0;
  for (size_t axis = 0; axis < steps.size(); ++axis) {
    origin -= static_cast<uint64_t>(frame.low[axis]) * steps[axis];
  }
  return origin;
}

void number_rows(const Machine& machine, const Rows& rows, const int32_t* order,
                 std::span<const int64_t> steps, uint64_t origin, int64_t* keys) {
  machine.for_ranges(rows.active, kRowsPerTask, [&](int64_t first, int64_t last) {
    with_width(rows.width, [&](auto width) {
      for (int64_t at = first; at < last; ++at) {
        const int32_t* row = rows.data + (order ? order[at] : at) * int64_t{width};
        uint64_t key = origin;
        for (int axis = 0; axis < width; ++axis)
          key += static_cast<uint64_t>(row[axis]) * steps[axis];
        keys[at] = static_cast<int64_t>(key);
      }
    });
  });
}

SortedRows::SortedRows(const Machine& machine, const Rows& rows)
    : order(std::make_shared<Buffer<int32_t>>(rows.count)), bounds(bounds_of(machine, rows)) {
  const std::vector<int64_t> steps = rows.active ? bounds.steps() : std::vector<int64_t>{};
  is_sorted = !steps.empty();
  const int64_t sorted = is_sorted ? rows.active : 0;
  std::iota(order->data() + sorted, order->data() + rows.count, static_cast<int32_t>(sorted));
  if (!is_sorted) {
    distinct = RowTable(machine, rows).distinct();
    return;
  }
  const Scratch workspace(thread_workspace(), 2 * rows.active * sizeof(int64_t));
  int64_t* keys = reinterpret_cast<int64_t*>(workspace.data());
  number_rows(machine, rows, nullptr, steps, origin_of(bounds, steps), keys);
  const uint64_t cells = steps[0] * (bounds.high[0] - bounds.low[0] + 1);
  distinct = sort_by_keys(machine, keys, keys + rows.active, rows.active, std::bit_width(cells - 1),
                          order->data());
}

}  // namespace lattice
