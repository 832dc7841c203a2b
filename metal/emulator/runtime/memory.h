// Buffers and threadgroup variables, and the checks on each access to them.
#pragma once
#include "state.h"

namespace emu {

// Each region sits in the middle of its own slot of address space. An address then names its
// region by a shift, and an overrun by any 32-bit index cannot land in another region. Slots are
// smaller where address space is short, as under an Arm kernel with 39-bit addresses.
constexpr int kMostSlotBits = 37, kFewestSlotBits = 26;
constexpr int kBufferSlots = 32;
constexpr int kSlots = 64;
constexpr u64 kStackBytes = (256 << 10) + 832;  // the odd part spreads stacks over cache sets
constexpr u64 kThreadgroupLimit = 32768;
constexpr u64 kAccessBudget = 1ul << 23;  // for one thread: about a second, waiting on memory

// The values of mem_flags are 1 << Space.
enum Space { kDevice, kThreadgroup };

// Who made an access and when: clock << 16 | atomic << 15 | SIMD group << 6 | lane.
using Stamp = u64;
constexpr Stamp kAtomicBit = 1 << 15;
constexpr Stamp kWho = kAtomicBit - 1;
constexpr Stamp kLaneBits = 63;
constexpr Stamp kWholeSimdGroup = 32;  // the "lane" of a simdgroup_load or simdgroup_store
constexpr Stamp kSeveralLanes = kLaneBits;
constexpr Stamp kSeveralSimdGroups = kWho;

struct Cell {
  Stamp write, read;
};

struct Region {
  u64 begin, bytes, mapped_bytes;
  const char* name;
  Cell* cells;  // one per 1 << shift bytes; null where accesses are not recorded
  u32 shift, element_bytes;
  Space space;
  bool writable, initialised;
};

static u64 arena, stacks, slot_bits;
static Region regions[kSlots];

// Stamps below a fence were made before the last barrier that covers that space.
static Stamp now, group_start;
static Stamp group_fence[2], simd_fence[kMaxSimdGroups][2];

static Stamp tick() { return now += 1 << 16; }

static bool reserve_address_space() {
  constexpr int kNone = 0, kReadWrite = 3, kPrivateAnonymousUnreserved = 0x4022;
  if (arena) return true;
  void* stack = mmap(nullptr, kStackBytes * kMaxThreads, kReadWrite, kPrivateAnonymousUnreserved, -1, 0);
  if (long(stack) == -1) return false;
  stacks = u64(stack);
  for (slot_bits = kMostSlotBits; slot_bits >= kFewestSlotBits; --slot_bits) {
    void* slots = mmap(nullptr, u64(kSlots) << slot_bits, kNone, kPrivateAnonymousUnreserved, -1, 0);
    if (long(slots) != -1) return arena = u64(slots);
  }
  return false;
}

static u64 half_slot() { return 1ul << (slot_bits - 1); }
static u64 slot_middle(int slot) { return arena + (u64(slot) << slot_bits) + half_slot(); }

static Cell* new_cells(u64 count) {
  Cell* cells = static_cast<Cell*>(calloc(count, sizeof(Cell)));
  if (!cells) fail("resources", "there is no memory left to record accesses; use checked=False");
  return cells;
}

static Region& open_region(int slot, const char* name, u64 bytes, u32 element_bytes, u32 misalignment,
                           Space space, bool writable, bool initialised) {
  Region& region = regions[slot];
  u64 needed = (bytes + misalignment + 0xffff) & ~0xfffful;
  if (needed > region.mapped_bytes) {
    if (needed > half_slot() || mprotect(reinterpret_cast<void*>(slot_middle(slot)), needed, 3))
      fail("resources", "there is no memory left for the %lu bytes of '%s'", bytes, name);
    region.mapped_bytes = needed;
  }
  u32 shift = __builtin_ctz(element_bytes);
  Cell* cells = writable && launch.checked ? new_cells(bytes >> shift) : nullptr;
  region = {slot_middle(slot) + misalignment, bytes, region.mapped_bytes, name, cells, shift,
            element_bytes, space, writable, initialised};
  return region;
}

static void close_regions() {
  constexpr u64 kKeptBytes = 16 << 20;
  constexpr int kFixedPrivateAnonymousUnreserved = 0x4032;
  for (int slot = 0; slot < kSlots; ++slot) {
    u64 mapped = regions[slot].mapped_bytes;
    free(regions[slot].cells);
    if (mapped > kKeptBytes) {
      mmap(reinterpret_cast<void*>(slot_middle(slot)), mapped, 0, kFixedPrivateAnonymousUnreserved, -1, 0);
      mapped = 0;
    }
    regions[slot] = {};
    regions[slot].mapped_bytes = mapped;
  }
}

// Accesses are recorded per element until one touches part of an element.
[[gnu::cold]] static void record_per_byte(Region& region) {
  Cell* cells = new_cells(region.bytes);
  for (u64 byte = 0; byte < region.bytes; ++byte) cells[byte] = region.cells[byte >> region.shift];
  free(region.cells);
  region.cells = cells;
  region.shift = 0;
}

static inline bool happened_before(Stamp earlier, Stamp me, Space space) {
  // Threadgroup memory starts afresh in each group, and nothing orders two groups.
  if (earlier < group_start) return earlier == 0 || space == kThreadgroup;
  if (earlier < group_fence[space]) return true;
  Stamp difference = (earlier ^ me) & kWho;
  if (difference == 0) return true;
  return difference <= kLaneBits && earlier < simd_fence[(me & kWho) >> 6][space];
}

// One stamp for two unordered accesses, which happens before something only if both do.
static inline Stamp merge(Stamp earlier, Stamp me) {
  Stamp keep_atomic = earlier & me & kAtomicBit ? ~0ul : ~kAtomicBit;
  if (earlier < group_start) return earlier & keep_atomic;
  bool same_simd_group = ((earlier ^ me) & kWho) <= kLaneBits;
  return (me | (same_simd_group ? kSeveralLanes : kSeveralSimdGroups)) & keep_atomic;
}

[[noreturn, gnu::cold]] static void fail_race(const Region& region, u64 cell, const char* mine,
                                              const char* theirs, Stamp other) {
  u64 element = (cell << region.shift) / region.element_bytes;
  if (other < group_start)
    fail("race", "%s '%s'[%lu], which another threadgroup %s; nothing orders two threadgroups", mine,
         region.name, element, theirs);
  char who[32] = "another thread";
  if ((other & kLaneBits) < kLanes)
    snprintf(who, sizeof who, "thread %lu", ((other & kWho) >> 6) * kLanes + (other & kLaneBits));
  fail("race", "%s '%s'[%lu], which %s %s with no %s barrier in between", mine, region.name, element,
       who, theirs, region.space == kDevice ? "mem_device" : "mem_threadgroup");
}

template <bool kWrite>
static inline void record(Region& region, u64 offset, u64 bytes, Stamp me) {
  if ((offset | bytes) & ((1ul << region.shift) - 1)) record_per_byte(region);
  const Space space = region.space;
  const Stamp written_since = space == kThreadgroup ? group_start : 1;
  Cell* cell = region.cells + (offset >> region.shift);
  for (Cell* end = cell + (bytes >> region.shift); cell < end; ++cell) {
    const Cell old = *cell;
    bool after_write = happened_before(old.write, me, space);
    bool after_read = happened_before(old.read, me, space);
    if (!after_write && !(old.write & me & kAtomicBit))
      fail_race(region, cell - region.cells, kWrite ? "writes" : "reads", "wrote", old.write);
    if (kWrite) {
      if (!after_read && !(old.read & me & kAtomicBit))
        fail_race(region, cell - region.cells, "writes", "read", old.read);
      cell->write = after_write ? me : merge(old.write, me);
    } else {
      if (old.write < written_since && !region.initialised)
        fail("uninitialised", "reads '%s'[%lu] before anything has written it", region.name,
             (u64(cell - region.cells) << region.shift) / region.element_bytes);
      cell->read = after_read ? me : merge(old.read, me);
    }
  }
}

// Checks one access. `who` holds the low 16 bits of its stamp.
template <bool kWrite>
[[gnu::always_inline]] static inline void check(u64 address, u64 bytes, u64 alignment, Stamp who) {
  const char* verb = kWrite ? "writes" : "reads";
  u64 slot = (address - arena) >> slot_bits;
  if (slot >= kSlots) {
    if (address - stacks < kStackBytes * kMaxThreads) return;
    if (!kWrite && address >= launch.image_begin && address < launch.image_end) return;
    fail("bounds", "%s at %#lx, far outside every buffer", verb, address);
  }
  Region& region = regions[slot];
  u64 offset = address - region.begin;
  if (offset >= region.bytes || bytes > region.bytes - offset) {
    if (!region.bytes) fail("bounds", "%s at %#lx, far outside every buffer", verb, address);
    fail("bounds", "%s %lu bytes at '%s'[%ld], which has %lu elements", verb, bytes, region.name,
         long(offset) / long(region.element_bytes), region.bytes / region.element_bytes);
  }
  if (address & (alignment - 1))
    fail("alignment", "%s a %lu-byte value at '%s'[%lu], %lu bytes past a multiple of its size", verb,
         alignment, region.name, offset / region.element_bytes, address & (alignment - 1));
  if (kWrite && !region.writable) fail("bounds", "writes to the input '%s'", region.name);
  if (region.space == kDevice) (kWrite ? launch.bytes_stored : launch.bytes_loaded) += bytes;
  if (++current->accesses > kAccessBudget)
    fail("progress", "is still running after %lu accesses; macOS ends long commands", kAccessBudget);
  if (region.cells) record<kWrite>(region, offset, bytes, now | who);
}

static inline Stamp who_runs() { return current->simd << 6 | current->lane; }

static void check_fully_written(const Region& region) {
  if (!region.cells || region.initialised) return;
  for (u64 cell = 0; cell < region.bytes >> region.shift; ++cell)
    if (!region.cells[cell].write)
      fail("uninitialised", "nothing writes '%s'[%lu]; write every element or pass init_value", region.name,
           (cell << region.shift) / region.element_bytes);
}

}  // namespace emu
