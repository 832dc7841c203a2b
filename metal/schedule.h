// The forms in which schedule.metal hands links to the products.

// The rows that slab_gemm multiplies, or skips, together.
constant constexpr int kSlab = 16;

// A packed link is its source row, above the slot of its output row in the pack. A job is a tap,
// above the number of its links in the pack.
constant constexpr int kSlotBits = 7;

METAL_FUNC int slot_of(uint link) {
  return int(link & ((1u << kSlotBits) - 1u));
}

METAL_FUNC int tap_of(int job) {
  return job >> kSlotBits;
}
