// What a SIMD group computes once all of its lanes have arrived.
#pragma once
#include "memory.h"

namespace emu {

constexpr u32 kPoison = 0xffffffff;

template <typename T>
static u32 combine_as(Op op, u32 left_bits, u32 right_bits) {
  T left = __builtin_bit_cast(T, left_bits), right = __builtin_bit_cast(T, right_bits);
  switch (op) {
    case kProduct: return __builtin_bit_cast(u32, T(left * right));
    case kMin: return right < left || left != left ? right_bits : left_bits;
    case kMax: return right > left || left != left ? right_bits : left_bits;
    case kAnd: return left_bits & right_bits;
    case kOr: return left_bits | right_bits;
    case kXor: return left_bits ^ right_bits;
    case kExchange: return right_bits;
    case kLoad:
    case kBroadcastFirst: return left_bits;
    default: return __builtin_bit_cast(u32, T(left + right));
  }
}

static u32 combine(Op op, Number number, u32 left, u32 right) {
  if (number == kFloat) return combine_as<float>(op, left, right);
  return number == kInt ? combine_as<int>(op, left, right) : combine_as<u32>(op, left, right);
}

#define EMU_EACH_LANE(lane, mask) \
  for (u32 rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

static void shuffle(Thread* lanes, u32 active) {
  u32 values[kLanes];
  EMU_EACH_LANE(lane, active) values[lane] = lanes[lane].value;
  EMU_EACH_LANE(lane, active) {
    u32 source = lanes[lane].argument;
    lanes[lane].value = source < kLanes && (active >> source & 1) ? values[source] : kPoison;
  }
}

static void reduce_or_scan(Thread* lanes, u32 active, Op op, Number number) {
  u32 total = 0, first = __builtin_ctz(active);
  EMU_EACH_LANE(lane, active) {
    u32 before = total, value = lanes[lane].value;
    if (op == kBallot) total |= value << lane;
    else total = lane == first ? value : combine(op, number, total, value);
    lanes[lane].value = op == kPrefixExclusiveSum ? before : total;
  }
  if (op == kPrefixExclusiveSum || op == kPrefixInclusiveSum) return;
  EMU_EACH_LANE(lane, active) lanes[lane].value = total;
}

struct Matrix {
  using Row = float __attribute__((vector_size(32)));
  Row rows[8];

  u64& pair(u32 lane) { return reinterpret_cast<u64*>(rows + matrix_row(lane))[matrix_column(lane) / 2]; }
};

struct Operands {
  Matrix a, b, c, product;
};

static Operands operands[kMaxSimdGroups];

static void multiply(Operands& m) {
  for (int row = 0; row < 8; ++row) {
    Matrix::Row sum = m.c.rows[row];
    for (int k = 0; k < 8; ++k) sum += m.a.rows[row][k] * m.b.rows[k];
    m.product.rows[row] = sum;
  }
  ++launch.mmas;
}

struct TensorPlace {
  u32 block, row, column;
};

// Where element `index` of a lane lies in a tensor of 16 x 16 blocks, before any transposition.
// GPUs without accelerators split a lane's quad in two, and interleave the blocks.
static TensorPlace tensor_place(u32 lane, u32 index, u32 n_blocks) {
  const u32 row = matrix_row(lane), pair = matrix_column(lane) / 2, quad = index / 4;
  if (launch.has_accelerators) return {quad / 2, row + 8 * (quad % 2), 4 * pair + index % 4};
  return {quad % n_blocks, row + 8 * (quad / n_blocks), 2 * pair + (index & 1) + 4 * (index & 2)};
}

static void multiply_tensors(Thread* lanes, u32 flags) {
  float left[16][16], right[16][32], sums[16][32];
  for (u32 lane = 0; lane < kLanes; ++lane) {
    for (u32 i = 0; i < 8; ++i) {
      const auto [block, row, column] = tensor_place(lane, i, 1);
      (flags & kTransposeLeft ? left[column][row] : left[row][column]) = lanes[lane].operands[i];
    }
    for (u32 i = 0; i < 16; ++i) {
      const auto [block, row, column] = tensor_place(lane, i, 2);
      (flags & kTransposeRight ? right[column][16 * block + row] : right[row][16 * block + column]) =
          lanes[lane].operands[8 + i];
      sums[row][16 * block + column] = lanes[lane].sums[i];
    }
  }
  for (int m = 0; m < 16; ++m)
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 32; ++n) sums[m][n] += left[m][k] * right[k][n];
  for (u32 lane = 0; lane < kLanes; ++lane) {
    for (u32 i = 0; i < 16; ++i) {
      const auto [block, row, column] = tensor_place(lane, i, 2);
      lanes[lane].sums[i] = sums[row][16 * block + column];
    }
  }
  ++launch.tensor_ops;
}

template <typename Bits>
static void copy_elements(Thread* lanes, const Tile& tile, bool store) {
  u64 row_step = tile.transpose ? sizeof(Bits) : tile.row_bytes;
  u64 column_step = tile.transpose ? tile.row_bytes : sizeof(Bits);
  for (u32 lane = 0; lane < kLanes; ++lane) {
    u64 address = tile.address + matrix_row(lane) * row_step + matrix_column(lane) * column_step;
    Bits& first = *reinterpret_cast<Bits*>(address);
    Bits& second = *reinterpret_cast<Bits*>(address + column_step);
    if (store) {
      first = Bits(lanes[lane].value);
      second = Bits(lanes[lane].value >> 32);
    } else {
      lanes[lane].value = first | u64(second) << 32;
    }
  }
}

static void copy_matrix(Thread* lanes, bool store) {
  const Tile tile = *lanes[0].tile;
  for (u32 lane = 1; lane < kLanes; ++lane) {
    const Tile& other = *lanes[lane].tile;
    if (other.address != tile.address || other.row_bytes != tile.row_bytes)
      fail("divergence", "lanes 0 and %u pass different pointers or strides to one simdgroup_%s", lane,
           store ? "store" : "load");
  }
  Stamp who = lanes[0].simd << 6 | kWholeSimdGroup;
  for (u32 row = 0; row < 8; ++row) {
    u64 address = tile.address + row * tile.row_bytes, bytes = 8 * tile.element_bytes;
    store ? check<true>(address, bytes, tile.element_bytes, who)
          : check<false>(address, bytes, tile.element_bytes, who);
  }
  tile.element_bytes == 2 ? copy_elements<unsigned short>(lanes, tile, store)
                          : copy_elements<u32>(lanes, tile, store);
}

static void raise_fences(Stamp* fences, u32 flags) {
  Stamp time = tick();
  if (flags & 1 << kDevice) fences[kDevice] = time;
  if (flags & 1 << kThreadgroup) fences[kThreadgroup] = time;
}

// `active` has a bit for each lane that waits at the operation.
static void resolve(Thread* lanes, u32 active) {
  const Thread& first = lanes[__builtin_ctz(active)];
  set_place(first.line);
  bool is_matrix = first.op >= kMatrixLoad && first.op <= kMatrixMultiply;
  if (is_matrix && active != ~0u)
    fail("divergence", "only %d of 32 lanes reach a matrix operation", __builtin_popcount(active));
  switch (first.op) {
    case kMatrixMultiply: return multiply(operands[first.simd]);
    case kTensorMultiply: return multiply_tensors(lanes, first.argument);
    case kMatrixLoad: return copy_matrix(lanes, false);
    case kMatrixStore: return copy_matrix(lanes, true);
    case kSimdBarrier: return raise_fences(simd_fence[first.simd], first.argument);
    case kShuffle: return shuffle(lanes, active);
    default: return reduce_or_scan(lanes, active, first.op, first.number);
  }
}

}  // namespace emu
