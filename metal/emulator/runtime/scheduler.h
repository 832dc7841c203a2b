// One fiber per thread. A SIMD group runs, lane by lane, until all its lanes wait at a threadgroup
// barrier or have finished; an atomic passes the turn to the next SIMD group.
#pragma once
#include "collectives.h"

namespace emu {

static Thread threads[kMaxThreads];
static u32 thread_count, simd_count;
static u32 lane_order[kLanes], simd_order[kMaxSimdGroups];
static u32 turn;  // index into simd_order
static Thread* batch[kLanes];
static u32 batch_size, batch_next;
static u64 buffer_addresses[kBufferSlots];

static void fill_order(u32* order, u32 count) {
  for (u32 i = 0; i < count; ++i) order[i] = launch.order == kReversed ? count - 1 - i : i;
  if (launch.order != kShuffled) return;
  for (u32 i = count; i > 1; --i) {
    u32 j = next_random() % i;
    u32 swapped = order[j];
    order[j] = order[i - 1];
    order[i - 1] = swapped;
  }
}

static bool make_batch(Thread* lanes, u32 mask) {
  batch_size = batch_next = 0;
  for (u32 lane : lane_order)
    if (mask >> lane & 1) batch[batch_size++] = lanes + lane;
  return mask;
}

static bool batch_runnable_lanes(u32 simd) {
  Thread* lanes = threads + simd * kLanes;
  u32 runnable = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) runnable |= u32(lanes[lane].state == kRunnable) << lane;
  return make_batch(lanes, runnable);
}

// Resolves the collective that a SIMD group waits at, if none of its lanes can still run.
static bool batch_resolved_lanes(u32 simd) {
  Thread* lanes = threads + simd * kLanes;
  const Thread* first = nullptr;
  u32 active = 0, elsewhere = 0;
  for (u32 lane = 0; lane < kLanes; ++lane) {
    const Thread& thread = lanes[lane];
    if (thread.state == kRunnable) return false;
    if (thread.state == kFinished || thread.op == kThreadgroupBarrier) continue;
    if (!first) first = &thread;
    if (thread.op != first->op || thread.line != first->line) elsewhere = thread.line;
    active |= 1u << lane;
  }
  if (!active) return false;
  if (elsewhere) {
    set_place(first->line);
    fail("divergence", "lanes of one SIMD group wait at different operations, here and on line %u", elsewhere);
  }
  resolve(lanes, active);
  EMU_EACH_LANE(lane, active) lanes[lane].state = kRunnable;
  return make_batch(lanes, active);
}

// Called when every thread has finished or waits at a threadgroup barrier.
static bool release_barrier() {
  Thread* first = threads;
  while (first < threads + thread_count && first->state == kFinished) ++first;
  if (first == threads + thread_count) return false;
  set_place(first->line);
  for (u32 index = 0; index < thread_count; ++index) {
    current = threads + index;
    if (current->state == kFinished) fail("divergence", "returns while other threads wait at this barrier");
    if (current->line != first->line)
      fail("divergence", "waits at the barrier on line %d while other threads wait at this one", current->line);
    current->state = kRunnable;
  }
  raise_fences(group_fence, first->argument);
  ++launch.barriers;
  fill_order(simd_order, simd_count);
  return true;
}

[[gnu::noinline]] static bool refill_batch() {
  if (batch_resolved_lanes(simd_order[turn])) return true;
  do {
    for (u32 tried = 0; tried < simd_count; ++tried) {
      turn = (turn + 1) % simd_count;
      if (batch_runnable_lanes(simd_order[turn])) return true;
    }
    turn = simd_count - 1;
  } while (release_barrier());
  return false;
}

static void* group_stack_pointer;

// Hands the processor straight to the next thread, or back to run_group when all have finished.
static inline void yield() {
  Thread* me = current;
  if (batch_next == batch_size && !refill_batch()) return emu_switch(&me->stack_pointer, group_stack_pointer);
  current = batch[batch_next++];
  if (current != me) emu_switch(&me->stack_pointer, current->stack_pointer);
}

static inline void wait_at(Op op, int line) {
  current->state = kWaiting;
  current->op = op;
  current->line = line;
  yield();
}

static void run_thread() {
  launch.entry(buffer_addresses, &current->position);
  launch.accesses += current->accesses;
  if (current->accesses > launch.longest_thread) launch.longest_thread = current->accesses;
  current->state = kFinished;
  yield();
}

static void run_group(Position position) {
  const u32* size = position.threads_per_threadgroup;
  thread_count = size[0] * size[1] * size[2];
  simd_count = (thread_count + kLanes - 1) / kLanes;
  position.simdgroups_per_threadgroup = simd_count;
  for (u32 index = 0; index < simd_count * kLanes; ++index) {
    Thread& thread = threads[index];
    thread.state = index < thread_count ? kRunnable : kFinished;
    thread.lane = position.thread_index_in_simdgroup = index % kLanes;
    thread.simd = position.simdgroup_index_in_threadgroup = index / kLanes;
    position.thread_index_in_threadgroup = index;
    u32 local[3] = {index % size[0], index / size[0] % size[1], index / size[0] / size[1]};
    for (int axis = 0; axis < 3; ++axis) {
      position.thread_position_in_threadgroup[axis] = local[axis];
      position.thread_position_in_grid[axis] =
          position.threadgroup_position_in_grid[axis] * position.dispatch_threads_per_threadgroup[axis] + local[axis];
    }
    thread.position = position;
    thread.accesses = 0;
    thread.stack_pointer = new_fiber(stacks + (index + 1) * kStackBytes, run_thread);
  }
  for (int slot = kBufferSlots; slot < kSlots; ++slot)
    if (regions[slot].bytes) memset(reinterpret_cast<void*>(regions[slot].begin), 0xff, regions[slot].bytes);
  group_start = tick();
  fill_order(lane_order, kLanes);
  fill_order(simd_order, simd_count);
  batch_runnable_lanes(simd_order[turn = 0]);
  current = batch[batch_next++];
  emu_switch(&group_stack_pointer, current->stack_pointer);
  current = nullptr;
}

static u64 greatest_common_divisor(u64 a, u64 b) { return b ? greatest_common_divisor(b, a % b) : a; }

static void run_grid() {
  Position position = {};
  position.threads_per_simdgroup = position.thread_execution_width = kLanes;
  u64 groups = 1;
  for (int axis = 0; axis < 3; ++axis) {
    u32 grid = launch.grid[axis], size = launch.threadgroup[axis] < grid ? launch.threadgroup[axis] : grid;
    position.threads_per_grid[axis] = grid;
    position.dispatch_threads_per_threadgroup[axis] = size;
    groups *= position.threadgroups_per_grid[axis] = (grid + size - 1) / size;
  }
  // Steps of a size coprime to the count visit every group once.
  u64 group = 0, step = 1;
  if (launch.order == kReversed) group = step = groups - 1;
  if (launch.order == kShuffled) {
    group = next_random() % groups;
    do step = 1 + next_random() % groups;
    while (greatest_common_divisor(step, groups) != 1);
  }
  for (u64 done = 0; done < groups; ++done, group = (group + step) % groups) {
    u64 rest = group;
    for (int axis = 0; axis < 3; ++axis) {
      u32 index = rest % position.threadgroups_per_grid[axis];
      rest /= position.threadgroups_per_grid[axis];
      u32 size = position.dispatch_threads_per_threadgroup[axis], left = launch.grid[axis] - index * size;
      position.threadgroup_position_in_grid[axis] = index;
      position.threads_per_threadgroup[axis] = left < size ? left : size;
    }
    run_group(position);
  }
}

}  // namespace emu
