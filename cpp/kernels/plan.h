// A kernel map laid out for convolution: blocks of output rows, each with a list of links per tap.
#pragma once

#include <mutex>

#include "kernels/rows.h"

namespace lattice {

constexpr int kBlockRows = 2048;

// Slots `first` to `last` of a block.
struct Span {
  int64_t block;
  int first;
  int last;
};

struct Plan {
  struct Block {
    struct Range {
      int64_t first = 0;
      int count = 0;
    };
    std::vector<Range> taps;
    Buffer<int32_t> sources;
    Buffer<uint16_t> slots;

    int64_t link_count() const { return sources.capacity(); }
    Links links(int tap) const {
      return {sources.data() + taps[tap].first, slots.data() + taps[tap].first, taps[tap].count};
    }
  };

  // The distinct input rows that a block reads, and the place among them of each link's source.
  struct Reads {
    std::vector<int32_t> rows;
    std::vector<int32_t> places;
  };

  int64_t n_out = 0;
  int volume = 0;
  // Slot s of block b is output row order[b * kBlockRows + s]. Where the rows have coordinates this
  // is their sorted order, so that a block reads few input rows however they are shuffled.
  std::shared_ptr<Buffer<int32_t>> order;
  std::vector<Block> blocks;
  // A tap that links each active row to itself, or -1. It is summed last.
  int own_tap = -1;

  // With no links yet. Without an order, the rows keep theirs.
  Plan(int64_t n_out, int volume, std::shared_ptr<Buffer<int32_t>> order = nullptr);

  const int32_t* rows(int64_t block) const { return order->data() + block * kBlockRows; }
  int rows_in(int64_t block) const {
    return static_cast<int>(std::min<int64_t>(kBlockRows, n_out - block * kBlockRows));
  }
  int64_t link_count() const;
  Links links(const Span&, int tap) const;
  // Each block, cut into equal spans of at most `rows` rows.
  std::vector<Span> spans(int rows) const;
  // Those of each block, listed when they are first asked for.
  const std::vector<Reads>& reads(const Machine&, int64_t n_in) const;

 private:
  std::unique_ptr<std::once_flag> listing_ = std::make_unique<std::once_flag>();
  mutable std::vector<Reads> reads_;
};

// Tap k links source row i to target row o when source[i] == target[o] * stride + offsets[k], with
// equal batches. `offsets` has a row for each tap.
struct Search {
  Rows source;
  const SortedRows& sorted_source;
  Rows target;
  const SortedRows& sorted_target;
  std::span<const int32_t> offsets;
  std::span<const int32_t> stride;

  int volume() const { return static_cast<int>(offsets.size() / stride.size()); }
};

Plan plan_from_search(const Machine&, const Search&);

// table[o * volume + k] is the input row that tap k brings to output row o, or -1.
Plan plan_from_table(const Machine&, const int32_t* table, int64_t n_out, int volume);
void fill_table(const Machine&, const Plan&, bool reverse_taps, int32_t* table);

// Child c has one link, by taps[c] to parents[c], unless that is -1. The outputs are the parents,
// or if `transposed` the children.
Plan plan_from_parents(const Machine&, std::span<const int32_t> parents, const int32_t* taps,
                       int64_t n_out, int volume, bool transposed);

// The same links with their sides swapped. `sorted`, if given, orders the new outputs.
Plan transposed_plan(const Machine&, const Plan&, int64_t n_out, const SortedRows* sorted);

// Each row linked to itself.
Plan identity_plan(const Machine&, int64_t rows);

// Collects the links of one block, a tap at a time.
class BlockWriter {
 public:
  BlockWriter(Plan::Block& block, int volume);
  // Room for the links of one tap, to be filled and then passed to `keep`.
  std::pair<int32_t*, uint16_t*> room();
  void keep(int tap, int count);
  void close();

 private:
  Plan::Block& block_;
  std::vector<int32_t>& sources_;
  std::vector<uint16_t>& slots_;
  size_t size_ = 0;
};

}  // namespace lattice
