// What compiled shaders and the runtime agree on. Valid as C++ and as C++ for OpenCL.
#pragma once

namespace emu {

// The value of each kernel attribute for one thread.
struct Position {
  unsigned thread_position_in_grid[3];
  unsigned thread_position_in_threadgroup[3];
  unsigned threadgroup_position_in_grid[3];
  unsigned threadgroups_per_grid[3];
  unsigned threads_per_grid[3];
  unsigned threads_per_threadgroup[3];
  unsigned dispatch_threads_per_threadgroup[3];
  unsigned thread_index_in_threadgroup;
  unsigned thread_index_in_simdgroup;
  unsigned simdgroup_index_in_threadgroup;
  unsigned simdgroups_per_threadgroup;
  unsigned threads_per_simdgroup;
  unsigned thread_execution_width;
};

enum Op {
  kSum, kProduct, kMin, kMax, kAnd, kOr, kXor, kExchange, kLoad,
  kPrefixInclusiveSum, kPrefixExclusiveSum,
  kShuffle, kBroadcastFirst, kBallot,
  kMatrixLoad, kMatrixStore, kTensorMultiply, kMatrixMultiply,
  kSimdBarrier, kThreadgroupBarrier,
};

enum TensorFlags { kTransposeLeft = 1, kTransposeRight = 2 };

// How to read the 32 bits that collectives and atomics work on.
enum Number { kInt, kUint, kFloat };

// Apple leaves the layout unspecified; this is the one that MLX's own kernels rely on.
constexpr unsigned matrix_row(unsigned lane) { return (lane >> 2 & 4) + (lane >> 1 & 3); }
constexpr unsigned matrix_column(unsigned lane) { return (lane >> 1 & 4) + (lane << 1 & 2); }

// A simdgroup_load or simdgroup_store.
struct Tile {
  unsigned long address;
  unsigned long row_bytes;
  unsigned element_bytes;
  unsigned transpose;
};

}  // namespace emu

// Addresses cross as integers, so that one declaration serves every address space.
extern "C" {
unsigned long emu_threadgroup_variable(int index, unsigned long bytes, unsigned element_bytes);
unsigned emu_lane();
void emu_barrier(emu::Op op, unsigned flags, int line);
unsigned emu_collective(emu::Op op, emu::Number number, unsigned bits, unsigned lane, int line);
// A lane's two elements travel as the two halves of 64 bits.
unsigned long emu_matrix_copy(emu::Op op, const emu::Tile* tile, unsigned long pair, int line);
unsigned long emu_matrix_multiply(unsigned long a, unsigned long b, unsigned long c, int line);
// `operands` points to a lane's 8 left and 16 right elements, and `sums` to its 16 sums, as floats.
void emu_tensor_multiply(unsigned long operands, unsigned long sums, int flags, int line);
unsigned emu_atomic(emu::Op op, emu::Number number, unsigned long address, unsigned bits, int line);
void emu_atomic_store(unsigned long address, unsigned bits, int line);
// Returns the old value, with bit 32 set if it was replaced.
unsigned long emu_atomic_compare_exchange(
    unsigned long address, unsigned expected, unsigned desired, int line);
}
