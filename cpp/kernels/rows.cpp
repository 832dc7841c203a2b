#include "kernels/rows.h"

#include <bit>
#include <cstring>
#include <utility>

namespace lattice {
namespace {

constexpr int64_t kRowsPerTask = 8192;
constexpr int kProbesAhead = 12;

LATTICE_INLINE uint32_t hash_row(const int32_t* row, int width) {
  uint64_t state = 0;
  for (int axis = 0; axis < width; axis += 2) {
    const uint64_t next = axis + 1 < width ? static_cast<uint32_t>(row[axis + 1]) : 0;
    state = (state ^ static_cast<uint32_t>(row[axis]) ^ next << 32) * 0x9e3779b97f4a7c15;
    state ^= state >> 32;
  }
  return state * 0xd6e8feb86659fd93 >> 32;
}

void hash_rows(const Rows& rows, int64_t first, int64_t last, uint32_t* hashes) {
  with_width(rows.width, [&](auto width) {
    for (int64_t row = first; row < last; ++row) hashes[row - first] = hash_row(rows[row], width);
  });
}

LATTICE_INLINE bool same_row(const int32_t* a, const int32_t* b, int width) {
  return width == 4 ? std::memcmp(a, b, 16) == 0 : std::equal(a, a + width, b);
}

}  // namespace

LATTICE_INLINE RowTable::Slot& RowTable::probe(const Rows& rows, const int32_t* query,
                                               uint32_t hash) const {
  for (size_t at = home(hash);; at = at + 1 == size_ ? 0 : at + 1) {
    Slot& slot = slots_[at];
    if (slot.row < 0 || (slot.hash == hash && same_row(rows[slot.row], query, rows.width))) {
      return slot;
    }
  }
}

RowTable::RowTable(const Machine& machine, const Rows& rows, const bool* mask, int32_t* first_equal)
    : size_(2 * rows.active + 1), slots_(size_) {
  const Buffer<uint32_t> hashes(rows.active);
  machine.for_ranges(size_, 2 * kRowsPerTask, [&](int64_t first, int64_t last) {
    std::fill(&slots_[first], slots_.data() + last, Slot{0, -1});
    hash_rows(rows, first / 2, last / 2, hashes.data() + first / 2);
  });
  for (int32_t row = 0; row < rows.active; ++row) {
    if (rows.active - row > kProbesAhead) {
      __builtin_prefetch(&slots_[home(hashes[row + kProbesAhead])]);
    }
    if (mask && !mask[row]) continue;
    Slot& slot = probe(rows, rows[row], hashes[row]);
    if (slot.row < 0) slot = {hashes[row], row}, ++distinct_;
    if (first_equal) first_equal[row] = slot.row;
  }
}

int32_t RowTable::find(const Rows& rows, const int32_t* query) const {
  return probe(rows, query, hash_row(query, rows.width)).row;
}

void RowTable::find_all(const Machine& machine, const Rows& rows, const Rows& queries,
                        int32_t* found) const {
  machine.for_ranges(queries.count, kRowsPerTask, [&](int64_t first, int64_t last) {
    uint32_t hashes[kRowsPerTask];
    hash_rows(queries, first, last, hashes);
    for (int64_t at = 0, count = last - first; at < count; ++at) {
      if (at + kProbesAhead < count) __builtin_prefetch(&slots_[home(hashes[at + kProbesAhead])]);
      found[first + at] = probe(rows, queries[first + at], hashes[at]).row;
    }
  });
}

int32_t unique_rows(const Machine& machine, const Rows& rows, const bool* mask, int32_t* first_rows,
                    int32_t* inverse) {
  std::fill_n(inverse, rows.count, -1);
  const RowTable table(machine, rows, mask, inverse);
  int32_t count = 0;
  for (int32_t row = 0; row < rows.active; ++row) {
    const int32_t first = inverse[row];
    if (first < 0) continue;
    // Written without a branch, which would be unpredictable.
    inverse[row] = count;
    inverse[row] = inverse[first];
    first_rows[count] = row;
    count += first == row;
  }
  std::fill(first_rows + count, first_rows + rows.count, 0);
  return count;
}

int32_t coarsen(const Machine& machine, const Rows& rows, std::span<const int32_t> stride,
                int32_t* cells, int32_t* parents, int32_t* taps) {
  const int width = rows.width;
  machine.for_ranges(rows.count, kRowsPerTask, [&](int64_t first, int64_t last) {
    std::fill(taps + first, taps + last, 0);
    for (int64_t row = first; row < last; ++row) cells[row * width] = rows[row][0];
    for (int axis = 1; axis < width; ++axis) {
      const int64_t size = stride[axis - 1];
      const int shift = std::countr_zero(static_cast<uint64_t>(size));
      for (int64_t row = first; row < last; ++row) {
        const int64_t value = rows[row][axis];
        const int64_t cell =
            size >> shift == 1 ? value >> shift : value / size - (value % size < 0);
        cells[row * width + axis] = static_cast<int32_t>(cell);
        taps[row] = static_cast<int32_t>(taps[row] * size + (value - cell * size));
      }
    }
  });
  const Buffer<int32_t> first_rows(rows.count);
  const int32_t count = unique_rows(machine, {cells, rows.count, width, rows.active}, nullptr,
                                    first_rows.data(), parents);
  with_width(width, [&](auto columns) {
    for (int64_t cell = 0; cell < count; ++cell) {
      std::memmove(cells + cell * columns, cells + int64_t{first_rows[cell]} * columns,
                   columns * sizeof(int32_t));
    }
  });
  return count;
}

void group_by(std::span<const int32_t> keys, int64_t groups, int32_t* offsets, int32_t* order) {
  std::fill_n(offsets, groups + 1, 0);
  for (int32_t key : keys) {
    if (key >= 0 && key < groups) ++offsets[key + 1];
  }
  // Each offset starts one group early, and reaches its place as its group fills.
  int32_t total = 0;
  for (int64_t group = 1; group <= groups; ++group) total += std::exchange(offsets[group], total);
  for (size_t position = 0; position < keys.size(); ++position) {
    const int32_t key = keys[position];
    if (key >= 0 && key < groups) order[offsets[key + 1]++] = static_cast<int32_t>(position);
  }
  std::fill(order + total, order + keys.size(), -1);
}

}  // namespace lattice
