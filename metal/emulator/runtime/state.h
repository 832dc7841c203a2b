// The state of the launch in progress, and how a fault ends it.
#pragma once
#include "abi.h"
#include "fiber.h"

// Built without system headers, so that the compiler in the ziglang wheel is all it needs.
extern "C" {
void* memset(void*, int, unsigned long);
void* memcpy(void*, const void*, unsigned long);
void* memmove(void*, const void*, unsigned long);
void* calloc(unsigned long, unsigned long);
void free(void*);
void* mmap(void*, unsigned long, int, int, int, long);
int mprotect(void*, unsigned long, int);
int snprintf(char*, unsigned long, const char*, ...);
int vsnprintf(char*, unsigned long, const char*, __builtin_va_list);
}

namespace emu {

using u32 = unsigned;
using u64 = unsigned long;

constexpr int kLanes = 32;
constexpr int kMaxThreads = 256;
constexpr int kMaxSimdGroups = kMaxThreads / kLanes;

// Buffer and Launch are mirrored in _runtime.py.
struct Buffer {
  const char* name;
  char* data;
  u64 bytes;
  u32 element_bytes;
  u32 misalignment;
  u32 is_output;
  u32 is_initialised;
};

enum Order { kForward, kReversed, kShuffled };

struct Launch {
  void (*entry)(const u64* buffers, const Position* position);
  u64 image_begin, image_end;  // the compiled shader, which holds its own constants
  const Buffer* buffers;
  const char* const* variable_names;
  u32 buffer_count;
  u32 grid[3], threadgroup[3];
  u32 checked, order, has_accelerators;
  u64 seed;

  u64 mmas, tensor_ops, barriers, bytes_loaded, bytes_stored, threadgroup_bytes;
  u64 accesses, longest_thread;

  const char* fault;
  u64 fault_address;
  int fault_line;
  char message[512];
};

enum State { kRunnable, kWaiting, kFinished };

struct Thread {
  void* stack_pointer;
  State state;
  Op op;
  int line;
  u32 lane, simd;
  Number number;
  u32 argument;
  u64 value, accesses;
  const Tile* tile;
  const float* operands;
  float* sums;
  Position position;
};

static Launch launch;
static Thread* current;
static void* host_stack_pointer;
static u64 random_state;

// Where the running operation comes from: a line of the shader, or else an address in its code.
static int place_line;
static u64 place_address;

static u32 next_random() {
  random_state = random_state * 6364136223846793005ul + 1442695040888963407ul;
  return random_state >> 33;
}

[[noreturn]] static void return_to_host() {
  void* abandoned;
  emu_switch(&abandoned, host_stack_pointer);
  __builtin_unreachable();
}

[[noreturn, gnu::cold, gnu::format(printf, 2, 3)]] static void fail(
    const char* fault, const char* format, ...) {
  __builtin_va_list arguments;
  __builtin_va_start(arguments, format);
  int length = vsnprintf(launch.message, sizeof launch.message, format, arguments);
  __builtin_va_end(arguments);
  if (current && length < int(sizeof launch.message)) {
    const u32* group = current->position.threadgroup_position_in_grid;
    snprintf(launch.message + length, sizeof launch.message - length,
             " (thread %u of threadgroup %u, %u, %u)",
             current->position.thread_index_in_threadgroup, group[0], group[1], group[2]);
  }
  launch.fault = fault;
  launch.fault_line = place_line;
  launch.fault_address = place_address;
  return_to_host();
}

static void set_place(int line) {
  place_line = line;
  place_address = 0;
}

}  // namespace emu
