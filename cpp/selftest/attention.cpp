// Attention and its gradients against plain loops over every query and key.
#include "kernels/attention.h"

#include <cmath>
#include <numeric>

#include "selftest/check.h"

namespace lattice::selftest {
namespace {

constexpr int kHeads = 2, kAxes = 3, kReach = 2, kSpan = 2 * kReach + 1;

uint32_t scramble(uint32_t bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// `sizes` has the queries and the keys of each group. `extras` adds a table and dropout.
void check_groups(const Machine& machine, const std::vector<std::pair<int, int>>& sizes, int width,
                  int value_width, Dtype dtype, bool extras) {
  Ints query_offsets{0}, key_offsets{0};
  for (const auto& [n_queries, n_keys] : sizes) {
    query_offsets.push_back(query_offsets.back() + n_queries);
    key_offsets.push_back(key_offsets.back() + n_keys);
  }
  const int rows = query_offsets.back() + 1, entries = key_offsets.back();
  const int channels = kHeads * width, value_channels = kHeads * value_width;
  Ints query_rows(rows - 1), key_rows(entries), cells(rows * kAxes);
  std::iota(query_rows.rbegin(), query_rows.rend(), 1);
  for (int32_t& row : key_rows) row = random_below(rows);
  for (int32_t& cell : cells) cell = random_below(7) - 3;
  const Array queries(rows, channels, dtype), keys(rows, channels, dtype);
  const Array values(rows, value_channels, dtype), cotangent(rows, value_channels, dtype);
  const Array table(kAxes * kSpan, kHeads);
  Scoring scoring{kHeads, 1 / std::sqrt(float(width))};
  if (extras)
    scoring = {kHeads, scoring.scale, table.floats(), cells.data(), kAxes, kReach, 0.25, 7};
  const Attention job{queries,
                      keys,
                      values,
                      {query_offsets.data(), query_rows.data(), nullptr, std::ssize(sizes)},
                      {key_offsets.data(), key_rows.data(), nullptr, std::ssize(sizes)},
                      scoring};

  const auto table_place = [&](int query, int key, int axis, int head) {
    const int offset = cells[query * kAxes + axis] - cells[key * kAxes + axis];
    return (axis * kSpan + kReach + std::clamp(offset, -kReach, kReach)) * kHeads + head;
  };
  const auto strength = [&](int query, int key, int head) {
    double score = 0;
    for (int c = head * width; c < (head + 1) * width; ++c)
      score += scoring.scale * queries(query, c) * keys(key, c);
    for (int axis = 0; axis < scoring.axes; ++axis)
      score += table.floats()[table_place(query, key, axis, head)];
    return std::exp(score);
  };
  // Call body(query, entry, head, its weight, what dropout multiplies that by).
  const auto for_pairs = [&](const auto& body) {
    for (size_t task = 0; task < sizes.size() * kHeads; ++task) {
      const int group = task / kHeads, head = task % kHeads;
      for (int at = query_offsets[group]; at < query_offsets[group + 1]; ++at) {
        const int query = query_rows[at], first = key_offsets[group];
        std::vector<double> strengths;
        for (int entry = first; entry < key_offsets[group + 1]; ++entry)
          strengths.push_back(strength(query, key_rows[entry], head));
        const double total = std::accumulate(strengths.begin(), strengths.end(), 0.0);
        const uint32_t stream = scramble((query * kHeads + head) ^ scoring.seed);
        for (int entry = first; entry < key_offsets[group + 1]; ++entry) {
          const bool kept = scramble(stream + key_rows[entry]) * 0x1p-32 >= scoring.dropout;
          body(query, entry, head, strengths[entry - first] / total,
               kept / (1.0 - scoring.dropout));
        }
      }
    }
  };

  using Sums = std::vector<double>;
  const auto listed = [](const Sums& sums, int columns) {
    return [&sums, columns](int64_t row, int column) { return sums[row * columns + column]; };
  };
  Sums attended(rows * value_channels);
  for_pairs([&](int query, int entry, int head, double weight, double share) {
    for (int c = head * value_width; c < (head + 1) * value_width; ++c)
      attended[query * value_channels + c] += weight * share * values(key_rows[entry], c);
  });
  Array out(rows, value_channels, dtype), log_totals(rows, kHeads);
  out.check("attend", machine, [&](const Machine& on) {
    attend(on, job, out, log_totals.floats());
  }, listed(attended, value_channels));

  Sums by_queries(rows * channels), by_keys(entries * channels),
      by_values(entries * value_channels);
  Sums by_table(kAxes * kSpan * kHeads);
  for_pairs([&](int query, int entry, int head, double weight, double share) {
    const int key = key_rows[entry];
    double slope = 0;
    for (int c = head * value_width; c < (head + 1) * value_width; ++c) {
      slope += weight * cotangent(query, c) * (share * values(key, c) - out(query, c));
      by_values[entry * value_channels + c] += weight * share * cotangent(query, c);
    }
    for (int c = head * width; c < (head + 1) * width; ++c) {
      by_queries[query * channels + c] += slope * scoring.scale * keys(key, c);
      by_keys[entry * channels + c] += slope * scoring.scale * queries(query, c);
    }
    for (int axis = 0; axis < kAxes; ++axis) by_table[table_place(query, key, axis, head)] += slope;
  });
  Array of_queries(rows, channels, dtype), of_keys(entries, channels, dtype);
  Array of_values(entries, value_channels, dtype), of_table(kAxes * kSpan, kHeads);
  const auto gradient = [&](const Machine& on) {
    attend_gradient(on, job, out, log_totals.floats(), cotangent,
                    {of_queries, of_keys, of_values, extras ? of_table.floats() : nullptr});
  };
  of_queries.check("attention's queries", machine, gradient, listed(by_queries, channels));
  of_keys.check("attention's keys", machine, gradient, listed(by_keys, channels));
  of_values.check("attention's values", machine, gradient, listed(by_values, value_channels));
  if (extras) of_table.check("attention's table", machine, gradient, listed(by_table, kHeads));
}

}  // namespace

void check_attention(const Machine& machine) {
  for (Dtype dtype : kDtypes) {
    // Groups that lack a side, and sizes below, at and above a tile.
    check_groups(machine, {{3, 0}, {65, 49}, {0, 2}, {1, 1}, {16, 48}}, 16, 16, dtype, false);
    check_groups(machine, {{19, 55}, {2, 7}}, 5, 19, dtype, true);
  }
  check_groups(machine, {{9, 13}}, 128, 80, Dtype::float32, false);
  // One group that is cut into pieces, and enough small ones for several threads.
  std::vector<std::pair<int, int>> sizes(500, {1, 2});
  sizes[7] = {1100, 6};
  check_groups(machine, sizes, 8, 3, Dtype::float32, true);
}

}  // namespace lattice::selftest
