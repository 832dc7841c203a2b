// The runtime's entry points: for Python, for the shim, and for the compiler's instrumentation.
#include "scheduler.h"

using namespace emu;

namespace {

constexpr u64 kIdleAtomicBudget = 1 << 21;
constexpr u64 kDriverStackBytes = 64 << 10;

alignas(16) char driver_stack[kDriverStackBytes];
u64 idle_atomics, idle_group;

// Runs on its own fiber, so that a fault anywhere can abandon the launch.
void drive() {
  for (u32 slot = 0; slot < launch.buffer_count; ++slot) {
    const Buffer& buffer = launch.buffers[slot];
    Region& region = open_region(slot, buffer.name, buffer.bytes, buffer.element_bytes, buffer.misalignment,
                                 kDevice, buffer.is_output, buffer.is_initialised);
    void* memory = reinterpret_cast<void*>(buffer_addresses[slot] = region.begin);
    buffer.is_initialised ? memcpy(memory, buffer.data, buffer.bytes) : memset(memory, 0xff, buffer.bytes);
  }
  run_grid();
  set_place(0);
  for (u32 slot = 0; slot < launch.buffer_count; ++slot) {
    const Buffer& buffer = launch.buffers[slot];
    if (!buffer.is_output) continue;
    check_fully_written(regions[slot]);
    memcpy(buffer.data, reinterpret_cast<void*>(regions[slot].begin), buffer.bytes);
  }
  return_to_host();
}

// Lets other threads in first, then checks an atomic access and returns its target.
u32& begin_atomic(u64 address, bool reads, int line) {
  yield();
  set_place(line);
  if (reads) check<false>(address, 4, 4, who_runs() | kAtomicBit);
  if (idle_group != group_start) idle_group = group_start, idle_atomics = 0;
  if (++idle_atomics > kIdleAtomicBudget)
    fail("progress", "spins on an atomic that nothing changes; threads and threadgroups must not wait for each other");
  return *reinterpret_cast<u32*>(address);
}

void write_atomic(u32& target, u32 bits) {
  check<true>(u64(&target), 4, 4, who_runs() | kAtomicBit);
  if (target != bits) idle_atomics = 0;
  target = bits;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void emu_run(Launch* request) {
  launch = *request;
  random_state = launch.seed;
  current = nullptr;
  set_place(0);
  if (reserve_address_space()) {
    emu_switch(&host_stack_pointer, new_fiber(u64(driver_stack) + kDriverStackBytes, drive));
    close_regions();
  } else {
    launch.fault = "resources";
    snprintf(launch.message, sizeof launch.message, "cannot reserve address space; lift 'ulimit -v'");
  }
  *request = launch;
}

u64 emu_threadgroup_variable(int index, u64 bytes, u32 element_bytes) {
  int slot = kBufferSlots + index;
  if (slot < kSlots && regions[slot].bytes) return regions[slot].begin;
  set_place(0);
  if (slot >= kSlots) fail("resources", "declares more than %d threadgroup variables", kSlots - kBufferSlots);
  launch.threadgroup_bytes += (bytes + 15) & ~15ul;
  if (launch.threadgroup_bytes > kThreadgroupLimit)
    fail("resources", "needs %lu bytes of threadgroup memory with '%s'; the limit is %lu",
         launch.threadgroup_bytes, launch.variable_names[index], kThreadgroupLimit);
  Region& region = open_region(slot, launch.variable_names[index], bytes, element_bytes, 0, kThreadgroup, true, false);
  return u64(memset(reinterpret_cast<void*>(region.begin), 0xff, bytes));
}

u32 emu_lane() { return current->lane; }

void emu_barrier(Op op, u32 flags, int line) {
  current->argument = flags;
  wait_at(op, line);
}

u32 emu_collective(Op op, Number number, u32 bits, u32 lane, int line) {
  current->number = number;
  current->value = bits;
  current->argument = lane;
  wait_at(op, line);
  return current->value;
}

u64 emu_matrix_copy(Op op, const Tile* tile, u64 pair, int line) {
  current->tile = tile;
  current->value = pair;
  wait_at(op, line);
  return current->value;
}

u64 emu_matrix_multiply(u64 a, u64 b, u64 c, int line) {
  Operands& mine = operands[current->simd];
  u32 lane = current->lane;
  mine.a.pair(lane) = a;
  mine.b.pair(lane) = b;
  mine.c.pair(lane) = c;
  wait_at(kMatrixMultiply, line);
  return mine.product.pair(lane);
}

void emu_tensor_multiply(u64 operands, u64 sums, int flags, int line) {
  current->operands = reinterpret_cast<const float*>(operands);
  current->sums = reinterpret_cast<float*>(sums);
  current->argument = flags;
  wait_at(kTensorMultiply, line);
}

u32 emu_atomic(Op op, Number number, u64 address, u32 bits, int line) {
  u32& target = begin_atomic(address, true, line);
  u32 old = target;
  if (op != kLoad) write_atomic(target, combine(op, number, old, bits));
  return old;
}

void emu_atomic_store(u64 address, u32 bits, int line) { write_atomic(begin_atomic(address, false, line), bits); }

u64 emu_atomic_compare_exchange(u64 address, u32 expected, u32 desired, int line) {
  u32& target = begin_atomic(address, true, line);
  u32 old = target;
  // Metal has only the weak form, which may fail although the values match.
  if (old != expected || next_random() % 4 == 0) return old;
  write_atomic(target, desired);
  return old | 1ul << 32;
}

// -fsanitize=thread calls these around every access. ThreadSanitizer itself is not linked.
#define EMU_CHECK(is_write, address, bytes, alignment) \
  place_line = 0;                                      \
  place_address = u64(__builtin_return_address(0));    \
  check<is_write>(u64(address), bytes, alignment, who_runs())

#define EMU_HOOKS(bytes)                                                                \
  void __tsan_read##bytes(void* at) { EMU_CHECK(false, at, bytes, bytes); }             \
  void __tsan_write##bytes(void* at) { EMU_CHECK(true, at, bytes, bytes); }             \
  void __tsan_unaligned_read##bytes(void* at) { EMU_CHECK(false, at, bytes, 1); }       \
  void __tsan_unaligned_write##bytes(void* at) { EMU_CHECK(true, at, bytes, 1); }

EMU_HOOKS(1) EMU_HOOKS(2) EMU_HOOKS(4) EMU_HOOKS(8) EMU_HOOKS(16)

void __tsan_init() {}

void* __tsan_memmove(void* to, const void* from, u64 bytes) {
  if (!bytes) return to;
  EMU_CHECK(false, from, bytes, 1);
  EMU_CHECK(true, to, bytes, 1);
  return memmove(to, from, bytes);
}

[[gnu::alias("__tsan_memmove")]] void* __tsan_memcpy(void* to, const void* from, u64 bytes);

void* __tsan_memset(void* to, int value, u64 bytes) {
  if (!bytes) return to;
  EMU_CHECK(true, to, bytes, 1);
  return memset(to, value, bytes);
}

// The start of the record that -fsanitize=undefined passes to each of its handlers.
struct SourceLocation {
  const char* file;
  int line;
};

#define EMU_HANDLER(name, fault, message)                          \
  void __ubsan_handle_##name##_abort(const SourceLocation* where) { \
    set_place(where->line);                                        \
    fail(fault, message);                                          \
  }

EMU_HANDLER(add_overflow, "overflow", "a signed sum overflows")
EMU_HANDLER(sub_overflow, "overflow", "a signed difference overflows")
EMU_HANDLER(mul_overflow, "overflow", "a signed product overflows; widen a factor first")
EMU_HANDLER(negate_overflow, "overflow", "a signed negation overflows")
EMU_HANDLER(divrem_overflow, "overflow", "an integer division overflows or divides by zero")
EMU_HANDLER(out_of_bounds, "bounds", "indexes an array past its declared length")

// The compiler calls this to round a float to bfloat.
__bf16 __truncsfbf2(float value) {
  u32 bits = __builtin_bit_cast(u32, value);
  u32 rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_bit_cast(__bf16, static_cast<unsigned short>(rounded >> 16));
}
}
#pragma GCC visibility pop
