// Rows, plans and neighbours against ordered maps and exhaustive search.
#include <array>
#include <limits>
#include <map>
#include <numeric>

#include "kernels/edges.h"
#include "kernels/neighbors.h"
#include "selftest/check.h"

namespace lattice::selftest {
namespace {

using Cell = std::array<int64_t, 4>;

Cell cell_of(const int32_t* row) { return {row[0], row[1], row[2], row[3]}; }

std::map<Cell, int32_t> first_rows_of(const Rows& rows) {
  std::map<Cell, int32_t> first;
  for (int32_t row = 0; row < rows.active; ++row) first.emplace(cell_of(rows[row]), row);
  return first;
}

// Two corner rows move `reach` apart on each axis, which widens the keys that number the cells.
Ints spread_cloud(int count, int32_t reach) {
  Ints cloud = random_cloud(count);
  for (int axis = 1; axis < 4 && reach; ++axis) cloud[axis] = reach, cloud[4 + axis] = -reach - 1;
  return cloud;
}

constexpr int32_t kReaches[] = {0, 1 << 17, std::numeric_limits<int32_t>::max()};

void check_numbering(const Machine& machine, int32_t reach) {
  Ints cloud = spread_cloud(9000, reach);
  const Ints again = random_cloud(9000);
  cloud.insert(cloud.end(), again.begin(), again.end());
  Rows rows = rows_of(cloud);
  rows.active -= 100;
  const auto first = first_rows_of(rows);
  expect(SortedRows(machine, rows).distinct == std::ssize(first), "the count of distinct rows");

  Ints found(rows.count), firsts(rows.count), inverse(rows.count), taps(rows.count), cells(cloud);
  RowTable(machine, rows).find_all(machine, rows, rows, found.data());
  const int32_t count = unique_rows(machine, rows, nullptr, firsts.data(), inverse.data());
  expect(count == std::ssize(first) && std::is_sorted(&firsts[0], &firsts[count]), "unique order");
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto at = first.find(cell_of(rows[row]));
    expect(found[row] == (at == first.end() ? -1 : at->second), "lookup");
    expect(row < rows.active ? firsts[inverse[row]] == found[row] : inverse[row] == -1, "inverse");
  }

  const Ints stride{2, 3, 1};
  Rows coarse = rows_of(cells);
  coarse.active = coarsen(machine, rows, stride, cells.data(), inverse.data(), taps.data());
  expect(std::ssize(first_rows_of(coarse)) == coarse.active, "coarse cells are distinct");
  for (int64_t row = 0; row < rows.active; ++row) {
    const Cell cell = cell_of(coarse[inverse[row]]);
    const Cell rebuilt{cell[0], cell[1] * 2 + taps[row] / 3, cell[2] * 3 + taps[row] % 3, cell[3]};
    expect(rebuilt == cell_of(rows[row]) && taps[row] >= 0 && taps[row] < 6, "coarsen");
  }
}

void check_grouping() {
  Ints keys(500), offsets(8), order(500), wanted;
  for (int32_t& key : keys) key = random_below(9) - 1;
  group_by(keys, 7, offsets.data(), order.data());
  for (int group = 0; group < 7; ++group) {
    for (int at = 0; at < 500; ++at) {
      if (keys[at] == group) wanted.push_back(at);
    }
    expect(offsets[group + 1] == std::ssize(wanted), "group offsets");
  }
  wanted.resize(500, -1);
  expect(order == wanted, "group order");
}

void check_neighbors(const Machine& machine) {
  constexpr int kLimit = 6, kReach = 5;
  const Ints points = random_cloud(700), asked = random_cloud(1100);
  const Rows rows = rows_of(points), queries = rows_of(asked);
  const NeighborTree tree(machine, rows);
  Ints offsets(queries.count + 1), wanted;
  tree.count(machine, queries, kReach, kLimit, &offsets[1]);
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  Ints owners(offsets.back()), sources(owners), ranks(owners);
  std::vector<float> distances(offsets.back());
  tree.nearest(machine, queries, kReach, offsets.data(),
               {owners.data(), sources.data(), ranks.data(), distances.data()});
  for (int64_t query = 0; query < queries.count; ++query) {
    std::multimap<int, int32_t> near;
    for (int32_t row = 0; row < rows.count; ++row) {
      int distance = 0;
      for (int axis = 0; axis < 4; ++axis) {
        const int gap = rows[row][axis] - queries[query][axis];
        distance += gap * gap * (axis ? 1 : kReach + 1);
      }
      if (distance <= kReach) near.emplace(distance, row);
    }
    int left = kLimit;
    for (auto at = near.begin(); at != near.end() && left--; ++at) wanted.push_back(at->second);
  }
  expect(sources == wanted, "nearest neighbours");
}

void check_entries(const Machine& machine, const Ints& table, int volume) {
  const int64_t count = table.size() / volume;
  const Rows rows{table.data(), count, volume, count};
  Ints offsets(count + 1);
  count_entries(machine, rows, &offsets[1]);
  std::partial_sum(offsets.begin(), offsets.end(), offsets.begin());
  Ints owners(offsets.back()), taps(owners), values(owners), rebuilt(table.size(), -1);
  list_entries(machine, rows, offsets.data(), owners.data(), taps.data(), values.data());
  for (size_t at = 0; at < values.size(); ++at)
    rebuilt[owners[at] * volume + taps[at]] = values[at];
  expect(rebuilt == table, "a table's entries");
}

Ints table_of(const Machine& machine, const Plan& plan) {
  Ints table(plan.n_out * plan.volume);
  fill_table(machine, plan, false, table.data());
  return table;
}

Ints swapped(const Ints& table, int64_t n_in, int volume) {
  Ints other(n_in * volume, -1);
  for (size_t at = 0; at < table.size(); ++at) {
    if (table[at] >= 0) other[table[at] * volume + at % volume] = at / volume;
  }
  return other;
}

void check_search(const Machine& machine, int count, int32_t reach, const Ints& stride,
                  const Ints& offsets) {
  const Ints fine = spread_cloud(count, reach), other = random_cloud(count / 2 + 1);
  Rows source = rows_of(fine);
  source.active -= count / 8;
  const bool is_same = stride == Ints{1, 1, 1};
  const Rows target = is_same ? source : rows_of(other);
  const SortedRows sorted(machine, source), sorted_other(machine, target);
  const Plan plan = plan_from_search(
      machine, {source, sorted, target, is_same ? sorted : sorted_other, offsets, stride});

  const auto first = first_rows_of(source);
  Ints wanted(target.count * plan.volume, -1);
  for (int64_t at = 0; at < target.active * plan.volume; ++at) {
    Cell cell = cell_of(target[at / plan.volume]);
    for (int axis = 0; axis < 3; ++axis) {
      cell[1 + axis] = cell[1 + axis] * stride[axis] + offsets[at % plan.volume * 3 + axis];
    }
    if (const auto found = first.find(cell); found != first.end()) wanted[at] = found->second;
  }
  expect(table_of(machine, plan) == wanted, "a searched plan");
  expect(table_of(machine, plan_from_table(machine, wanted.data(), target.count, plan.volume)) ==
             wanted,
         "a plan from a table");
  expect(table_of(machine, transposed_plan(machine, plan, source.count, &sorted)) ==
             swapped(wanted, source.count, plan.volume),
         "a transposed plan");
  check_entries(machine, wanted, plan.volume);
}

void check_parents(const Machine& machine) {
  constexpr int kParents = 2500, kVolume = 4;
  Ints parents, taps, wanted(kParents * kVolume, -1);
  for (int child = 0; child < 5000; ++child) {
    const int place = random_below(kParents * kVolume);
    parents.push_back(wanted[place] < 0 ? place / kVolume : -1);
    taps.push_back(place % kVolume);
    if (wanted[place] < 0) wanted[place] = child;
  }
  const auto table = [&](int64_t n_out, bool transposed) {
    return table_of(machine,
                    plan_from_parents(machine, parents, taps.data(), n_out, kVolume, transposed));
  };
  expect(table(kParents, false) == wanted, "a plan from parents");
  expect(table(5000, true) == swapped(wanted, 5000, kVolume), "a plan to children");
}

}  // namespace

void check_rows(const Machine& machine) {
  for (int32_t reach : kReaches) check_numbering(machine, reach);
  check_grouping();
  check_neighbors(machine);
}

void check_plans(const Machine& machine) {
  const Ints uneven{0, 0, 1, 0, 0, -1, 0, 0, 0, 1, -1, 0, 1, -1, 1, -2, 0, 3};
  const Ints symmetric{9, 0, 0, 0, 1, 1, 0, 1, 0, -9, 0, 0, 0, -1, 0, 0, -1, -1};
  const Ints unit{1, 1, 1}, strided{2, 1, 3};
  for (const auto& [stride, offsets] :
       {std::pair(unit, uneven), {unit, symmetric}, {strided, uneven}}) {
    for (int32_t reach : kReaches) check_search(machine, 7000, reach, stride, offsets);
    for (int count : {1, 2, 3, 2049}) check_search(machine, count, 0, stride, offsets);
  }
  check_parents(machine);
}

}  // namespace lattice::selftest
