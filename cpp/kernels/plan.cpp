#include "kernels/plan.h"

#include <limits>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace lattice {
namespace {

thread_local std::vector<int32_t> collected_sources;
thread_local std::vector<uint16_t> collected_slots;

// Fill a block from links that visit(emit) gives as emit(source, slot, tap), in order of slot.
template <typename Visit>
void sort_into_block(Plan::Block& block, int volume, const Visit& visit) {
  block.taps.resize(volume);
  visit([&](int32_t, int, int tap) { ++block.taps[tap].count; });
  int64_t total = 0;
  for (auto& range : block.taps) {
    range.first = total;
    total += std::exchange(range.count, 0);
  }
  block.sources.reserve(total);
  block.slots.reserve(total);
  visit([&](int32_t source, int slot, int tap) {
    const int64_t at = block.taps[tap].first + block.taps[tap].count++;
    block.sources[at] = source;
    block.slots[at] = static_cast<uint16_t>(slot);
  });
}

// Fill a plan from links in any order. Link e goes by taps[e] to the output at positions[e] in the
// plan's order, from sources[e], or from row e if there are no sources.
void sort_into_plan(const Machine& machine, Plan& plan, std::span<const int32_t> positions,
                    const int32_t* sources, const int32_t* taps) {
  const Buffer<int32_t> offsets(plan.n_out + 1), links(positions.size());
  group_by(positions, plan.n_out, offsets.data(), links.data());
  machine.for_each(plan.blocks.size(), [&](int64_t block) {
    const int32_t* first = links.data() + offsets[block * kBlockRows];
    const int32_t* last = links.data() + offsets[block * kBlockRows + plan.rows_in(block)];
    sort_into_block(plan.blocks[block], plan.volume, [&](const auto& emit) {
      for (int32_t link : std::span(first, last)) {
        emit(sources ? sources[link] : link, positions[link] % kBlockRows, taps[link]);
      }
    });
  });
}

}  // namespace

Plan::Plan(int64_t n_out, int volume, std::shared_ptr<Buffer<int32_t>> given)
    : n_out(n_out), volume(volume), order(std::move(given)), blocks(ceil_div(n_out, kBlockRows)) {
  if (order) return;
  order = std::make_shared<Buffer<int32_t>>(n_out);
  std::iota(order->data(), order->data() + n_out, 0);
}

int64_t Plan::link_count() const {
  int64_t count = 0;
  for (const Block& block : blocks) count += block.link_count();
  return count;
}

Links Plan::links(const Span& span, int tap) const {
  const Links all = blocks[span.block].links(tap);
  const uint16_t *first = all.slots, *last = all.slots + all.count;
  if (span.first > 0) first = std::lower_bound(first, last, span.first);
  if (span.last < rows_in(span.block)) last = std::lower_bound(first, last, span.last);
  return {all.sources + (first - all.slots), first, static_cast<int>(last - first)};
}

std::vector<Span> Plan::spans(int rows) const {
  std::vector<Span> spans;
  for (int64_t block = 0; block < std::ssize(blocks); ++block) {
    const int size = rows_in(block), count = ceil_div(size, rows);
    for (int i = 0; i < count; ++i)
      spans.push_back({block, size * i / count, size * (i + 1) / count});
  }
  return spans;
}

const std::vector<Plan::Reads>& Plan::reads(const Machine& machine, int64_t n_in) const {
  const auto list = [&](int64_t first, int64_t last) {
    std::vector<int32_t> place_of(n_in, -1), rows;
    for (int64_t block = first; block < last; ++block) {
      const Buffer<int32_t>& sources = blocks[block].sources;
      std::vector<int32_t> places(sources.capacity());
      rows.resize(places.size());
      int32_t count = 0;
      for (size_t link = 0; link < places.size(); ++link) {
        // Written without a branch, which would be unpredictable.
        int32_t& place = place_of[rows[count] = sources[link]];
        const bool is_new = place < 0;
        places[link] = place += is_new * (count + 1);
        count += is_new;
      }
      reads_[block] = {{rows.begin(), rows.begin() + count}, std::move(places)};
      for (int32_t row : reads_[block].rows) place_of[row] = -1;
    }
  };
  std::call_once(*listing_, [&] {
    reads_.resize(blocks.size());
    machine.for_ranges(blocks.size(), ceil_div(blocks.size(), machine.threads), list);
  });
  return reads_;
}

BlockWriter::BlockWriter(Plan::Block& block, int volume)
    : block_(block), sources_(collected_sources), slots_(collected_slots) {
  block.taps.resize(volume);
}

std::pair<int32_t*, uint16_t*> BlockWriter::room() {
  if (slots_.size() < size_ + kBlockRows) {
    sources_.resize(size_ + kBlockRows);
    slots_.resize(size_ + kBlockRows);
  }
  return {&sources_[size_], &slots_[size_]};
}

void BlockWriter::keep(int tap, int count) {
  block_.taps[tap] = {static_cast<int64_t>(size_), count};
  size_ += count;
}

void BlockWriter::close() {
  std::copy_n(sources_.data(), size_, block_.sources.reserve(size_));
  std::copy_n(slots_.data(), size_, block_.slots.reserve(size_));
}

Plan plan_from_table(const Machine& machine, const int32_t* table, int64_t n_out, int volume) {
  Plan plan(n_out, volume);
  machine.for_each(plan.blocks.size(), [&](int64_t block) {
    BlockWriter writer(plan.blocks[block], volume);
    for (int tap = 0; tap < volume; ++tap) {
      const auto [sources, slots] = writer.room();
      const int32_t* column = table + block * kBlockRows * volume + tap;
      int count = 0;
      for (int slot = 0, rows = plan.rows_in(block); slot < rows; ++slot) {
        sources[count] = column[int64_t{slot} * volume];
        slots[count] = static_cast<uint16_t>(slot);
        count += sources[count] >= 0;
      }
      writer.keep(tap, count);
    }
    writer.close();
  });
  return plan;
}

void fill_table(const Machine& machine, const Plan& plan, bool reverse_taps, int32_t* table) {
  const int64_t volume = plan.volume;
  const std::vector<Span> spans = plan.spans(512);
  machine.for_each(spans.size(), [&](int64_t index) {
    const Span& span = spans[index];
    const int32_t* rows = plan.rows(span.block);
    for (int slot = span.first; slot < span.last; ++slot) {
      std::fill_n(table + rows[slot] * volume, volume, -1);
    }
    for (int tap = 0; tap < volume; ++tap) {
      const Links links = plan.links(span, tap);
      int32_t* column = table + (reverse_taps ? volume - 1 - tap : tap);
      for (int i = 0; i < links.count; ++i)
        column[rows[links.slots[i]] * volume] = links.sources[i];
    }
  });
}

Plan plan_from_parents(const Machine& machine, std::span<const int32_t> parents,
                       const int32_t* taps, int64_t n_out, int volume, bool transposed) {
  Plan plan(n_out, volume);
  if (!transposed) {
    sort_into_plan(machine, plan, parents, nullptr, taps);
    return plan;
  }
  machine.for_each(plan.blocks.size(), [&](int64_t block) {
    sort_into_block(plan.blocks[block], volume, [&](const auto& emit) {
      for (int slot = 0, rows = plan.rows_in(block); slot < rows; ++slot) {
        const int64_t child = block * kBlockRows + slot;
        if (parents[child] >= 0) emit(parents[child], slot, taps[child]);
      }
    });
  });
  return plan;
}

Plan transposed_plan(const Machine& machine, const Plan& forward, int64_t n_out,
                     const SortedRows* sorted) {
  Plan plan(n_out, forward.volume, sorted ? sorted->order : nullptr);
  const Buffer<int32_t> position_of(n_out);
  for (int32_t position = 0; position < n_out; ++position) {
    position_of[(*plan.order)[position]] = position;
  }
  std::vector<int64_t> starts{0};
  for (const auto& block : forward.blocks)
    starts.push_back(starts.back() + block.sources.capacity());
  const size_t count = starts.back();
  if (count > std::numeric_limits<int32_t>::max()) {
    throw std::length_error(
        "A relation with over 2^31 links cannot be transposed; split the batch.");
  }
  const Buffer<int32_t> positions(count), sources(count), taps(count);
  machine.for_each(forward.blocks.size(), [&](int64_t block) {
    int64_t at = starts[block];
    for (int tap = 0; tap < forward.volume; ++tap) {
      const Links links = forward.blocks[block].links(tap);
      for (int i = 0; i < links.count; ++i, ++at) {
        positions[at] = position_of[links.sources[i]];
        sources[at] = forward.rows(block)[links.slots[i]];
        taps[at] = tap;
      }
    }
  });
  sort_into_plan(machine, plan, {positions.data(), count}, sources.data(), taps.data());
  return plan;
}

Plan identity_plan(const Machine& machine, int64_t rows) {
  Plan plan(rows, 1);
  plan.own_tap = 0;
  machine.for_ranges(plan.blocks.size(), 16, [&](int64_t first, int64_t last) {
    for (int64_t index = first; index < last; ++index) {
      Plan::Block& block = plan.blocks[index];
      const int count = plan.rows_in(index);
      block.taps = {{0, count}};
      std::copy_n(plan.rows(index), count, block.sources.reserve(count));
      uint16_t* slots = block.slots.reserve(count);
      std::iota(slots, slots + count, 0);
    }
  });
  return plan;
}

}  // namespace lattice
