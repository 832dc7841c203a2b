// Finding a kernel's links. Cells are numbered in a frame that holds both sides, so that a tap is a
// constant added to a sorted list, and its links come from a merge. Rows too far apart for that are
// hashed.
#include <limits>
#include <tuple>

#include "kernels/plan.h"

namespace lattice {
namespace {

constexpr int kScanWidth = 4;

// The box that holds the source rows, and every cell that a tap reaches.
Frame joint_frame(const Search& search) {
  Frame frame = search.sorted_source.bounds;
  const Frame& target = search.sorted_target.bounds;
  const size_t axes = search.stride.size();
  const auto include = [&](size_t axis, int64_t stride, int64_t offset) {
    frame.low[axis] = std::min(frame.low[axis], target.low[axis] * stride + offset);
    frame.high[axis] = std::max(frame.high[axis], target.high[axis] * stride + offset);
  };
  include(0, 1, 0);
  for (size_t at = 0; at < search.offsets.size(); ++at) {
    include(1 + at % axes, search.stride[at % axes], search.offsets[at]);
  }
  return frame;
}

// Taps whose cells have consecutive numbers, from `shift` up: one scan finds them all.
struct Run {
  uint64_t shift;
  std::vector<int> taps;
};

// What each tap adds to a cell's number, and the tap, in ascending order.
using Shifts = std::vector<std::pair<int64_t, int>>;

Shifts shifts_of(const Search& search, const std::vector<int64_t>& steps) {
  const size_t axes = search.stride.size();
  Shifts shifts;
  for (int tap = 0; tap < search.volume(); ++tap) {
    uint64_t shift = 0;
    for (size_t axis = 0; axis < axes; ++axis) {
      shift += static_cast<uint64_t>(search.offsets[tap * axes + axis]) * steps[1 + axis];
    }
    shifts.emplace_back(static_cast<int64_t>(shift), tap);
  }
  std::sort(shifts.begin(), shifts.end());
  return shifts;
}

std::vector<Run> runs_of(Shifts::const_iterator first, Shifts::const_iterator last) {
  std::vector<Run> runs;
  for (const auto& [shift, tap] : std::span(first, last)) {
    const uint64_t bits = shift;
    if (runs.empty() || runs.back().shift + runs.back().taps.size() != bits)
      runs.push_back({bits, {}});
    runs.back().taps.push_back(tap);
  }
  return runs;
}

struct Merge {
  const int64_t* keys;  // Of the source rows, ascending, then kScanWidth that are larger than any.
  const int32_t* order;
  int64_t count;
};

// Outputs that have a source within a run's reach, and the position of the first such source.
struct Candidates {
  int32_t positions[kBlockRows];
  uint16_t slots[kBlockRows];
  int count;
};

void find_candidates(const Merge& merge, const int64_t* bases, int rows, const Run& run,
                     Candidates& found) {
  const int64_t* keys = merge.keys;
  const uint64_t shift = run.shift;
  const int64_t reach = run.taps.size();
  const auto wanted_at = [=](int slot) { return static_cast<int64_t>(bases[slot] + shift); };
  const auto start_at = [&](int slot) {
    return std::lower_bound(keys, keys + merge.count, wanted_at(slot)) - keys;
  };
  // Steps are counted rather than branched on: they are short, and unpredictable.
  const auto advance = [&](int64_t& at, int slot) {
    const int64_t wanted = wanted_at(slot);
    while (__builtin_expect(keys[at + kScanWidth - 1] < wanted, 0)) at += kScanWidth;
    at += (keys[at] < wanted) + (keys[at + 1] < wanted) + (keys[at + 2] < wanted);
    found.positions[slot] = static_cast<int32_t>(at);
  };
  // Two scans at once, as each waits on its own last step.
  const int half = rows / 2;
  int64_t front = start_at(0), back = start_at(half);
  for (int slot = 0; slot < half; ++slot) advance(front, slot), advance(back, half + slot);
  advance(back, rows - 1);

  int count = 0;
  for (int slot = 0; slot < rows; ++slot) {
    const int32_t at = found.positions[slot];
    found.positions[count] = at;
    found.slots[count] = static_cast<uint16_t>(slot);
    count += keys[at] < wanted_at(slot) + reach;
  }
  found.count = count;
}

// The links' sources are rows if the merge has an order, and otherwise sorted positions.
void merge_block(const Merge& merge, const int64_t* bases, int rows, const std::vector<Run>& runs,
                 BlockWriter& writer) {
  Candidates found;
  for (const Run& run : runs) {
    find_candidates(merge, bases, rows, run, found);
    uint64_t shift = run.shift;
    for (int tap : run.taps) {
      const auto [sources, slots] = writer.room();
      int count = 0;
      for (int i = 0; i < found.count; ++i) {
        const int32_t at = found.positions[i];
        const uint16_t slot = found.slots[i];
        const bool hit = merge.keys[at] == static_cast<int64_t>(bases[slot] + shift);
        sources[count] = at;
        slots[count] = slot;
        count += hit;
        found.positions[i] = at + hit;
      }
      for (int i = 0; merge.order && i < count; ++i) sources[i] = merge.order[sources[i]];
      writer.keep(tap, count);
      ++shift;
    }
  }
}

// Fill each block with fill(writer, first position, active rows).
template <typename Fill>
void fill_blocks(const Machine& machine, const Search& search, Plan& plan, const Fill& fill) {
  machine.for_each(plan.blocks.size(), [&](int64_t block) {
    BlockWriter writer(plan.blocks[block], plan.volume);
    const int64_t first = block * kBlockRows;
    const int64_t rows = std::min<int64_t>(kBlockRows, search.target.active - first);
    if (rows > 0) fill(writer, first, static_cast<int>(rows));
    writer.close();
  });
}

// A symmetric kernel over distinct rows: the links of a tap, with their sides swapped, are those of
// the opposite tap, and still in order. So only the upper half of the taps is merged.
void search_by_mirroring(const Machine& machine, const Search& search, const Merge& merge,
                         const Shifts& shifts, Plan& plan) {
  const size_t middle = shifts.size() / 2;
  const std::vector<Run> runs = runs_of(shifts.begin() + middle, shifts.end());
  Plan upper(plan.n_out, plan.volume, plan.order);
  fill_blocks(machine, search, upper, [&](BlockWriter& writer, int64_t first, int rows) {
    merge_block({merge.keys, nullptr, merge.count}, merge.keys + first, rows, runs, writer);
  });
  fill_blocks(machine, search, plan, [&](BlockWriter& writer, int64_t first, int rows) {
    const int64_t block = first / kBlockRows;
    for (size_t at = middle; at < shifts.size(); ++at) {
      const auto [shift, tap] = shifts[at];
      const Links own = upper.blocks[block].links(tap);
      auto [sources, slots] = writer.room();
      for (int i = 0; i < own.count; ++i) sources[i] = merge.order[own.sources[i]];
      std::copy_n(own.slots, own.count, slots);
      writer.keep(tap, own.count);
      if (shift == 0) continue;

      std::tie(sources, slots) = writer.room();
      int count = 0;
      const int64_t* lowest =
          std::lower_bound(merge.keys, merge.keys + first, merge.keys[first] - shift);
      for (int64_t other = (lowest - merge.keys) / kBlockRows; other <= block; ++other) {
        const Links links = upper.blocks[other].links(tap);
        const int32_t* order = merge.order + other * kBlockRows;
        int i = std::lower_bound(links.sources, links.sources + links.count, first) - links.sources;
        for (; i < links.count && links.sources[i] < first + rows; ++i, ++count) {
          sources[count] = order[links.slots[i]];
          slots[count] = static_cast<uint16_t>(links.sources[i] - first);
        }
        if (i < links.count) break;
      }
      writer.keep(shifts[shifts.size() - 1 - at].second, count);
    }
  });
}

void search_by_merging(const Machine& machine, const Search& search, const Frame& frame,
                       const std::vector<int64_t>& steps, bool same_rows, Plan& plan) {
  const int64_t count = search.source.active;
  const int64_t size = count + kScanWidth + (same_rows ? 0 : search.target.active);
  const Scratch workspace(thread_workspace(), size * sizeof(int64_t));
  int64_t* keys = reinterpret_cast<int64_t*>(workspace.data());
  int64_t* bases = same_rows ? keys : keys + count + kScanWidth;
  const Merge merge{keys, search.sorted_source.order->data(), count};
  const uint64_t origin = origin_of(frame, steps);
  number_rows(machine, search.source, merge.order, steps, origin, keys);
  std::fill_n(keys + count, kScanWidth, std::numeric_limits<int64_t>::max());
  if (!same_rows) {
    std::vector<int64_t> strided = steps;
    for (size_t axis = 1; axis < steps.size(); ++axis) {
      strided[axis] = static_cast<uint64_t>(steps[axis]) * search.stride[axis - 1];
    }
    number_rows(machine, search.target, plan.order->data(), strided, origin, bases);
  }
  const Shifts shifts = shifts_of(search, steps);
  const auto opposed = [](const auto& low, const auto& high) { return low.first == -high.first; };
  if (same_rows && search.sorted_source.distinct == count &&
      std::equal(shifts.begin(), shifts.end(), shifts.rbegin(), opposed)) {
    return search_by_mirroring(machine, search, merge, shifts, plan);
  }
  const std::vector<Run> runs = runs_of(shifts.begin(), shifts.end());
  fill_blocks(machine, search, plan, [&](BlockWriter& writer, int64_t first, int rows) {
    merge_block(merge, bases + first, rows, runs, writer);
  });
}

void search_by_hashing(const Machine& machine, const Search& search, Plan& plan) {
  const RowTable table(machine, search.source);
  const size_t axes = search.stride.size();
  fill_blocks(machine, search, plan, [&](BlockWriter& writer, int64_t first, int rows) {
    std::vector<int32_t> cell(1 + axes);
    for (int tap = 0; tap < plan.volume; ++tap) {
      const auto [sources, slots] = writer.room();
      int count = 0;
      for (int slot = 0; slot < rows; ++slot) {
        const int32_t* row = search.target[(*plan.order)[first + slot]];
        bool fits = true;
        cell[0] = row[0];
        for (size_t axis = 0; axis < axes; ++axis) {
          const int64_t value =
              int64_t{row[1 + axis]} * search.stride[axis] + search.offsets[tap * axes + axis];
          cell[1 + axis] = static_cast<int32_t>(value);
          fits &= cell[1 + axis] == value;
        }
        sources[count] = fits ? table.find(search.source, cell.data()) : -1;
        slots[count] = static_cast<uint16_t>(slot);
        count += sources[count] >= 0;
      }
      writer.keep(tap, count);
    }
  });
}

}  // namespace

Plan plan_from_search(const Machine& machine, const Search& search) {
  Plan plan(search.target.count, search.volume(), search.sorted_target.order);
  const size_t axes = search.stride.size();
  const auto all_equal = [](std::span<const int32_t> values, int32_t wanted) {
    return std::all_of(values.begin(), values.end(),
                       [=](int32_t value) { return value == wanted; });
  };
  const bool same_rows =
      &search.sorted_source == &search.sorted_target && all_equal(search.stride, 1);
  for (int tap = 0; same_rows && tap < plan.volume; ++tap) {
    if (all_equal(search.offsets.subspan(tap * axes, axes), 0)) plan.own_tap = tap;
  }
  if (search.sorted_source.is_sorted && search.sorted_target.is_sorted) {
    const Frame frame = joint_frame(search);
    if (const std::vector<int64_t> steps = frame.steps(); !steps.empty()) {
      search_by_merging(machine, search, frame, steps, same_rows, plan);
      return plan;
    }
  }
  search_by_hashing(machine, search, plan);
  return plan;
}

}  // namespace lattice
