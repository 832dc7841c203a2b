// A vector of floats on the instruction set being built, and its loads and stores for each dtype.
// Nothing in simd/ may call an inline function of the standard library: the linker could hand its
// copy, built for a newer processor, to other callers.
#pragma once

#include "kernels/micro_kernels.h"

#if defined(LATTICE_AVX512) || defined(LATTICE_AVX2)
#include <immintrin.h>
#elif defined(LATTICE_NEON)
#include <arm_neon.h>
#endif

#define LATTICE_LAMBDA __attribute__((always_inline))
#define LATTICE_UNROLL _Pragma("GCC unroll 16")
#define LATTICE_UNROLL_TWICE _Pragma("GCC unroll 2")
#define LATTICE_NO_UNROLL _Pragma("GCC unroll 1")

namespace lattice::LATTICE_ISA {

// A register tile has up to kTileVectors vectors in each of tile_rows(vectors) rows.
#if defined(LATTICE_AVX512)
constexpr int kLanes = 16, kTileVectors = 4;
constexpr int tile_rows(int vectors) { return vectors == 4 ? 6 : 8; }
#elif defined(LATTICE_AVX2)
constexpr int kLanes = 8, kTileVectors = 2;
constexpr int tile_rows(int) { return 6; }
#elif defined(LATTICE_NEON)
constexpr int kLanes = 4, kTileVectors = 4;
constexpr int tile_rows(int) { return 5; }
#else
constexpr int kLanes = 4, kTileVectors = 2;
constexpr int tile_rows(int) { return 4; }
#endif

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));

struct Half {
  uint16_t bits;
};
struct BFloat {
  uint16_t bits;
};

template <int N>
struct Constant {
  static constexpr int value = N;
  LATTICE_INLINE constexpr operator int() const { return N; }
};
using Whole = Constant<kLanes>;

template <typename T>
LATTICE_INLINE T lesser(T a, T b) {
  return a < b ? a : b;
}

// Call body(Constant<count>) for a count from 1 to Most.
template <int Most, typename Body>
LATTICE_INLINE void with_constant(int count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// Call body with a value of the type that stores `dtype`.
template <typename Body>
LATTICE_INLINE void with_type(Dtype dtype, const Body& body) {
  if (dtype == Dtype::float32) return body(float{});
  if (dtype == Dtype::float16) return body(Half{});
  body(BFloat{});
}

// Call body(column, lanes) for each vector of a row; `lanes` is Whole for all but a ragged last
// one.
template <typename Body>
LATTICE_INLINE void for_vectors(int columns, const Body& body) {
  int column = 0;
  for (; column + kLanes <= columns; column += kLanes) body(column, Whole{});
  if (column < columns) body(column, columns - column);
}

LATTICE_INLINE Vec splat(float value) { return value - Vec{}; }

LATTICE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) {
#if defined(LATTICE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(LATTICE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(LATTICE_NEON)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

LATTICE_INLINE Vec select(Ints mask, Vec yes, Vec no) { return mask ? yes : no; }

LATTICE_INLINE void fetch(const void* address) { __builtin_prefetch(address, 0, 3); }
LATTICE_INLINE void fetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

// Prefetching may run past the end of an array, where pointer arithmetic is undefined.
LATTICE_INLINE const char* beyond(const void* address, int64_t bytes) {
  return reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(address) + bytes);
}

LATTICE_INLINE void fetch_row(const char* row, int64_t bytes) {
  const int64_t skipped = reinterpret_cast<uintptr_t>(row) % kCacheLine;
  for (int64_t at = -skipped; at < bytes; at += kCacheLine) fetch(beyond(row, at));
}

// Call body(row) on each row, while those of the given matrices that come soon are fetched. The
// processor's own prefetcher stops at every page.
template <typename Body, typename... Matrices>
LATTICE_INLINE void for_rows(RowSet rows, const Body& body, const Matrix& first,
                             const Matrices&... others) {
  constexpr int64_t kBytesAhead = 2048;
  const int64_t bytes = lesser(first.row_bytes(), kBytesAhead), distance = kBytesAhead / bytes;
  for (int64_t at = 0; at < rows.count; ++at) {
    const int64_t soon = rows[lesser(at + distance, rows.count - 1)];
    for (int64_t offset = 0; offset < bytes; offset += kCacheLine) {
      fetch(first.row(soon) + offset);
      ((others ? fetch(others.row(soon) + offset) : void()), ...);
    }
    body(rows[at]);
  }
}

// The first `lanes` lanes; the others are zero.
template <typename V>
LATTICE_INLINE V read_lanes(const void* from, int lanes) {
  V bits{};
  if (lanes == kLanes) {
    __builtin_memcpy(&bits, from, sizeof bits);
    return bits;
  }
#if defined(LATTICE_AVX512)
  if constexpr (sizeof(V) == sizeof(Vec)) return (V)_mm512_maskz_loadu_ps((1u << lanes) - 1, from);
  else return (V)_mm256_maskz_loadu_epi16((1u << lanes) - 1, from);
#else
  constexpr int size = sizeof bits[0];
  LATTICE_UNROLL
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    auto item = bits[0];
    if (lane >= lanes) break;
    __builtin_memcpy(&item, static_cast<const char*>(from) + lane * size, size);
    bits[lane] = item;
  }
  return bits;
#endif
}

template <typename V>
LATTICE_INLINE void write_lanes(void* to, V bits, int lanes) {
  if (lanes == kLanes) {
    __builtin_memcpy(to, &bits, sizeof bits);
    return;
  }
#if defined(LATTICE_AVX512)
  if constexpr (sizeof(V) == sizeof(Vec))
    _mm512_mask_storeu_ps(to, (1u << lanes) - 1, (__m512)bits);
  else _mm256_mask_storeu_epi16(to, (1u << lanes) - 1, (__m256i)bits);
#else
  LATTICE_UNROLL
  for (int lane = 0; lane < kLanes - 1; ++lane) {
    if (lane >= lanes) break;
    const auto item = bits[lane];
    __builtin_memcpy(static_cast<char*>(to) + lane * sizeof item, &item, sizeof item);
  }
#endif
}

LATTICE_INLINE Words extend(Shorts bits) {
#if defined(LATTICE_AVX512)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)bits);
#elif defined(LATTICE_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)bits);
#else
  return __builtin_convertvector(bits, Words);
#endif
}

LATTICE_INLINE Vec widen(Shorts bits, BFloat) { return (Vec)(extend(bits) << 16); }

LATTICE_INLINE Shorts narrow(Vec value, BFloat) {
  const Words bits = (Words)value;
  const Words nearest = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(value == value ? nearest : Words{} + 0x7fc0, Shorts);
}

LATTICE_INLINE Vec widen(Shorts bits, Half) {
#if defined(LATTICE_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, (__m256i)bits);
#elif defined(LATTICE_AVX2)
  return _mm256_cvtph_ps((__m128i)bits);
#elif defined(LATTICE_NEON)
  return (Vec)vcvt_f32_f16((float16x4_t)bits);
#else
  const Words wide = extend(bits), magnitude = wide & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)magnitude, Vec) * 0x1p-24f);
  const Words normal = (magnitude << 13) + (112u << 23);
  const Words large = magnitude >= 0x7c00 ? normal + (112u << 23) : normal;
  return (Vec)((magnitude < 0x400 ? subnormal : large) | (wide & 0x8000) << 16);
#endif
}

LATTICE_INLINE Shorts narrow(Vec value, Half) {
#if defined(LATTICE_AVX512)
  return (Shorts)_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(LATTICE_AVX2)
  return (Shorts)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(LATTICE_NEON)
  return (Shorts)vcvt_f16_f32((float32x4_t)value);
#else
  const Words bits = (Words)value & 0x7fffffff;
  // Adding one half leaves a subnormal's rounded digits at the bottom of the word.
  const Words subnormal = (Words)((Vec)bits + 0.5f) - (126u << 23);
  const Words normal = (bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  const Words special = bits > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words magnitude = bits < (113u << 23) ? subnormal : bits < (143u << 23) ? normal : special;
  return __builtin_convertvector(magnitude | (((Words)value >> 16) & 0x8000), Shorts);
#endif
}

template <typename T = float>
LATTICE_INLINE Vec load(const void* row, int64_t column, int lanes = kLanes) {
  const T* from = static_cast<const T*>(row) + column;
  if constexpr (sizeof(T) == 4) return read_lanes<Vec>(from, lanes);
  else return widen(read_lanes<Shorts>(from, lanes), T{});
}

template <typename T = float>
LATTICE_INLINE void store(void* row, int64_t column, Vec value, int lanes = kLanes) {
  T* to = static_cast<T*>(row) + column;
  if constexpr (sizeof(T) == 4) write_lanes(to, value, lanes);
  else write_lanes(to, narrow(value, T{}), lanes);
}

template <typename T>
LATTICE_INLINE Vec rounded(Vec value) {
  if constexpr (sizeof(T) == 4) return value;
  else return widen(narrow(value, T{}), T{});
}

LATTICE_INLINE Vec rounded(Vec value, Dtype dtype) {
  if (dtype == Dtype::float32) return value;
  return dtype == Dtype::float16 ? rounded<Half>(value) : rounded<BFloat>(value);
}

// 0, 1, 2 and so on.
LATTICE_INLINE Ints lane_numbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_lanes<Ints>(kNumbers, kLanes);
}

// Combine term(column, lanes) over a row. Lanes past its end hold `neutral`.
template <typename Term, typename Combine>
LATTICE_INLINE float fold_row(int columns, float neutral, const Term& term,
                              const Combine& combine) {
  Vec total = splat(neutral);
  for_vectors(columns, [&](int column, auto lanes) LATTICE_LAMBDA {
    const Vec value = term(column, lanes);
    total = combine(total, lanes == kLanes
                               ? value
                               : select(lane_numbers() < int{lanes}, value, splat(neutral)));
  });
  typedef float Quad __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &total, sizeof total);
  LATTICE_UNROLL
  for (int quad = 1; quad < kLanes / 4; ++quad) quads[0] = combine(quads[0], quads[quad]);
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}

template <typename Term>
LATTICE_INLINE float row_sum(int columns, const Term& term) {
  return fold_row(columns, 0, term, [](auto a, auto b) LATTICE_LAMBDA { return a + b; });
}

}  // namespace lattice::LATTICE_ISA
