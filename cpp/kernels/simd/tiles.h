// The weight loaders: any float view, or packed codes, to one float32 tile.
#pragma once

#include <utility>

#include "kernels/simd/vector.h"

namespace lattice::LATTICE_ISA {

template <int From, int... Lane>
LATTICE_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (From + Lane / 2 + Lane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(From + Lane / 2 + Lane % 2 * kLanes)...});
#endif
}

LATTICE_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr std::make_integer_sequence<int, kLanes> lanes;
  LATTICE_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec mixed[kLanes];
    LATTICE_UNROLL
    for (int row = 0; row < kLanes / 2; ++row) {
      mixed[2 * row] = interleave<0>(rows[row], rows[row + kLanes / 2], lanes);
      mixed[2 * row + 1] = interleave<kLanes / 2>(rows[row], rows[row + kLanes / 2], lanes);
    }
    LATTICE_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = mixed[row];
  }
}

// The bits of `lanes` items that lie `step` items apart.
template <typename V, typename T>
LATTICE_INLINE V read_strided(const T* from, int64_t step, int lanes) {
  if (step == 1) return read_lanes<V>(from, lanes);
  T items[kLanes] = {};
  for (int lane = 0; lane < lanes; ++lane) items[lane] = from[lane * step];
  return read_lanes<V>(items, kLanes);
}

template <typename T>
LATTICE_INLINE Vec load_strided(const T* from, int64_t step, int lanes) {
  if constexpr (sizeof(T) == 4) return read_strided<Vec>(from, step, lanes);
  else return widen(read_strided<Shorts>(from, step, lanes), T{});
}

template <typename T>
LATTICE_INLINE const T* element(const WeightView& view, int out, int tap, int in) {
  return static_cast<const T*>(view.data) + out * view.out_step + tap * view.tap_step +
         in * view.in_step;
}

template <typename T>
void copy_tile(const WeightView view, const TileRange range, float* tile) {
  const T* corner = element<T>(view, range.first_out, range.tap, range.first_in);
  if (view.in_step != 1) {
    for (int in = 0; in < range.depth; ++in) {
      const T* from = corner + in * view.in_step;
      for_vectors(range.columns, [&](int out, auto lanes) LATTICE_LAMBDA {
        fetch(beyond(from + out * view.out_step, 8 * view.in_step * int64_t{sizeof(T)}));
        store(tile, in * range.width + out,
              load_strided(from + out * view.out_step, view.out_step, lanes));
      });
    }
    return;
  }
  for (int out = 0; out < range.columns; out += kLanes) {
    for (int in = 0; in < range.depth; in += kLanes) {
      const int lanes = lesser(kLanes, range.depth - in);
      Vec block[kLanes];
      LATTICE_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        const T* from = corner + lesser(out + row, range.columns - 1) * view.out_step + in;
        fetch_to_l2(beyond(from, range.depth * sizeof(T)));
        block[row] = load<T>(from, 0, lanes);
      }
      transpose(block);
      LATTICE_UNROLL
      for (int row = 0; row < kLanes; ++row) {
        if (row < lanes) store(tile, (in + row) * range.width + out, block[row]);
      }
    }
  }
}

template <typename T, int Bits>
void unpack_tile(const Weight& packed, const TileRange range, float* tile) {
  constexpr int kCodes = 32 / Bits;
  const Weight weight = packed;
  const int end = range.first_in + range.depth;
  for (int out = 0; out < range.columns; out += kLanes) {
    const int lanes = lesser(kLanes, range.columns - out), channel = range.first_out + out;
    float* to = tile + out;
    for (int in = range.first_in, group = in / weight.group_size; in < end; ++group) {
      const auto of_group = [&](const WeightView& view) LATTICE_LAMBDA {
        return load_strided(element<T>(view, channel, range.tap, group), view.out_step, lanes);
      };
      const Vec scale = of_group(weight.scales), bias = of_group(weight.biases);
      const auto emit = [&](Words codes) LATTICE_LAMBDA {
        const Vec code = __builtin_convertvector((Ints)(codes & ((1 << Bits) - 1)), Vec);
        store(to, 0, rounded<T>(code * scale + bias));
        to += range.width;
      };
      for (const int stop = lesser(end, (group + 1) * weight.group_size); in < stop;) {
        const uint32_t* from = element<uint32_t>(weight.values, channel, range.tap, in / kCodes);
        fetch_to_l2(beyond(from, weight.values.tap_step * 4));
        const Words word = read_strided<Words>(from, weight.values.out_step, lanes);
        if (in % kCodes == 0 && in + kCodes <= stop) {
          LATTICE_UNROLL
          for (int code = 0; code < kCodes; ++code) emit(word >> (code * Bits));
          in += kCodes;
        } else {
          emit(word >> (in++ % kCodes * Bits));
        }
      }
    }
  }
}

inline void load_tile(const Weight& weight, const TileRange& range, Dtype precision, float* tile) {
  const auto unpack = [&]<typename T>(T, const TileRange& part, float* to) {
    if (weight.bits == 4) unpack_tile<T, 4>(weight, part, to);
    else unpack_tile<T, 8>(weight, part, to);
  };
  with_type(weight.dtype, [&]<typename T>(T type) {
    if (!weight.bits) return copy_tile<T>(weight.values, range, tile);
    if (!weight.transposed) return unpack(type, range, tile);
    alignas(kCacheLine) float stored[kTileWidth * kTileDepth];
    unpack(type,
           {range.tap, range.first_out, range.columns, range.first_in, range.depth, kTileDepth},
           stored);
    copy_tile<float>({stored, kTileDepth, 0, 1}, {0, 0, range.depth, 0, range.columns, range.width},
                     tile);
  });
  for (int out = round_up(range.columns, kLanes); out < range.width; out += kLanes) {
    for (int in = 0; in < range.depth; ++in) store(tile, in * range.width + out, Vec{});
  }
  if (precision == Dtype::float32 || precision == weight.dtype) return;
  for (int at = 0, size = range.depth * range.width; at < size; at += kLanes) {
    store(tile, at, rounded(load(tile, at), precision));
  }
}

}  // namespace lattice::LATTICE_ISA
