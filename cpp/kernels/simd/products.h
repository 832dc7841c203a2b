// The matrix product of one tap of a convolution, a register tile at a time.
#pragma once

#include "kernels/simd/epilogue.h"
#include "kernels/simd/register_tile.h"

namespace lattice::LATTICE_ISA {

constexpr int kStepChannels = 16;

// Rows of a matrix, by a list of their numbers.
struct ListedRows {
  const char* data;
  int64_t stride;
  const int32_t* numbers;

  LATTICE_INLINE const char* operator[](int at) const { return data + numbers[at] * stride; }
};

// The links of one register tile, and what it fetches for later tiles: a little at each step of
// channels, so that memory and arithmetic overlap.
struct TileJob {
  ListedRows inputs;
  int depth;
  const float* weights;
  const char* sums;  // Where those of slot 0 would lie.
  const uint16_t* slots;

  ListedRows upcoming;
  int upcoming_step;
  const char* upcoming_weights;
  int weight_lines;
};

// Sums of `Width` columns, covered by register tiles side by side.
template <int Width>
struct Tiling {
  static constexpr int kVectors = Width / kLanes < kTileVectors ? Width / kLanes : kTileVectors;
  static constexpr int kRows = tile_rows(kVectors);

  // A link that occurs twice is added once.
  template <bool IsNarrow>
  LATTICE_INLINE static void multiply(TileJob& job) {
    LATTICE_NO_UNROLL
    for (int column = 0; column < Width; column += kVectors * kLanes) {
      const auto sums_of = [&](int row) LATTICE_LAMBDA {
        return (float*)beyond(job.sums, (int64_t{job.slots[row]} * Width + column) * sizeof(float));
      };
      RegisterTile<kRows, kVectors> registers;
      registers.for_each([&](int row, int at, Vec& sum) LATTICE_LAMBDA {
        sum = Vec{};
        if (!IsNarrow && at % kWidthStep == 0) fetch(sums_of(row) + at);
      });
      const float* rows[kRows];
      LATTICE_UNROLL
      for (int row = 0; row < kRows; ++row) rows[row] = (const float*)job.inputs[row];
      const float* weights = job.weights + column;
      const auto add_channels = [&]<int Count>(Constant<Count>) LATTICE_LAMBDA {
        LATTICE_UNROLL
        for (int channel = 0; channel < Count; ++channel, weights += Width) {
          registers.add([&](int row) LATTICE_LAMBDA { return rows[row][channel]; }, weights);
          asm volatile("" ::: "memory");  // Overlapping the channels would spill the sums.
        }
        LATTICE_UNROLL
        for (int row = 0; row < kRows; ++row) rows[row] = in_register(rows[row] + Count);
      };

      int left = job.depth;
      for (; left >= kStepChannels; left -= kStepChannels) {
        if (column == 0) fetch_ahead(job);
        add_channels(Constant<kStepChannels>{});
      }
      LATTICE_NO_UNROLL
      for (; left > 0; --left) add_channels(Constant<1>{});

      float* outputs[kRows];
      LATTICE_UNROLL
      for (int row = 0; row < kRows; ++row) outputs[row] = sums_of(row);
      registers.for_each([&](int row, int at, Vec& sum)
                             LATTICE_LAMBDA { sum += load(outputs[row], at); });
      registers.for_each([&](int row, int at, Vec& sum)
                             LATTICE_LAMBDA { store(outputs[row], at, sum); });
    }
  }

  // On its own, it has all the registers to itself.
  __attribute__((noinline)) static void multiply_apart(TileJob& job) { multiply<false>(job); }

  LATTICE_INLINE static void fetch_ahead(TileJob& job) {
    LATTICE_UNROLL
    for (int row = 0; row < kRows; ++row) fetch(job.upcoming[row]);
    job.upcoming.data = beyond(job.upcoming.data, job.upcoming_step);
    for (int line = 0; line < job.weight_lines; ++line) {
      fetch_to_l2(beyond(job.upcoming_weights, line * kCacheLine));
    }
    job.upcoming_weights = beyond(job.upcoming_weights, job.weight_lines * kCacheLine);
  }
};

// A narrow product has a constant `Depth`, and rows without gaps. Its tiles are over so soon that
// working out their addresses would otherwise take as long as their arithmetic.
template <typename T, int Width, int Depth = 0>
void multiply_links(const TapProduct& product) {
  constexpr int kRows = Tiling<Width>::kRows;
  static constexpr int32_t kInOrder[] = {0, 1, 2, 3, 4, 5, 6, 7};
  const Links links = product.links, next = product.next_links;
  const char* const feats = product.feats.data;
  const int depth = Depth ? Depth : product.feats.columns;
  const int64_t stride = Depth ? Depth * sizeof(T) : product.feats.stride;
  alignas(kCacheLine) float widened[kRows][kTileDepth];

  // The last tile fills up by repeating its last link.
  const int whole = links.count / kRows * kRows;
  int32_t last_sources[kRows];
  uint16_t last_slots[kRows];
  LATTICE_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const int link = lesser(whole + row, links.count - 1);
    last_sources[row] = links.sources[link], last_slots[row] = links.slots[link];
  }
  const auto own_rows = [&](int first) LATTICE_LAMBDA {
    return ListedRows{feats, stride, first < whole ? links.sources + first : last_sources};
  };
  const auto upcoming_rows = [&](int first) LATTICE_LAMBDA {
    if (first < links.count || next.count < kRows) return own_rows(first);
    const int at = lesser((first - links.count) / kRows * kRows, next.count - kRows);
    return ListedRows{product.next_feats.data, product.next_feats.stride, next.sources + at};
  };
  // A shallow tile is over sooner than memory answers, so it looks further ahead.
  const int distance = kRows * (depth <= 16 ? 3 : depth <= 64 ? 2 : 1);
  // The steps miss the last line of a row that starts or ends inside one.
  const bool is_ragged =
      depth % kStepChannels || (reinterpret_cast<uintptr_t>(feats) | stride) % kCacheLine;

  TileJob job{};
  job.depth = depth;
  job.weights = product.tile;
  job.sums = beyond(product.sums.data, -int64_t{product.sums.first_slot} * Width * 4);
  job.upcoming_step = kStepChannels * sizeof(T);
  if (!Depth && product.next_tile) {
    job.upcoming_weights = reinterpret_cast<const char*>(product.next_tile);
    job.weight_lines = lesser<int>(16, ceil_div(Width, ceil_div(links.count, kRows)));
  }
  for (int first = 0; first < links.count; first += kRows) {
    job.inputs = own_rows(first);
    job.slots = first < whole ? links.slots + first : last_slots;
    job.upcoming = upcoming_rows(first + distance);
    for (int row = 0; is_ragged && row < kRows; ++row) {
      fetch(beyond(job.upcoming[row], depth * sizeof(T) - 1));
    }
    if constexpr (sizeof(T) != 4) {
      for (int row = 0; row < kRows; ++row) widen_row<T>(job.inputs[row], depth, widened[row]);
      job.inputs = {reinterpret_cast<char*>(widened), sizeof widened[0], kInOrder};
    }
    if constexpr (Depth != 0) Tiling<Width>::template multiply<true>(job);
    else Tiling<Width>::multiply_apart(job);
    if (product.finish) {
      const int slot = links.slots[0] + first, end = links.slots[0] + links.count;
      finish_slots<T>(product.sums, slot, lesser(slot + kRows, end), end, *product.finish);
    }
  }
}

inline void multiply(const TapProduct& product) {
  with_type(product.feats.dtype, [&]<typename T>(T) {
    with_constant<kTileWidth / kWidthStep>(product.sums.width / kWidthStep, [&](auto width) {
      multiply_links<T, width.value * kWidthStep>(product);
    });
  });
}

inline void multiply_narrow(const TapProduct& product) {
  with_constant<2>(product.feats.columns / kStepChannels, [&](auto depth) {
    with_constant<2>(product.sums.width / kWidthStep, [&](auto width) {
      multiply_links<float, width.value * kWidthStep, depth.value * kStepChannels>(product);
    });
  });
}

}  // namespace lattice::LATTICE_ISA
