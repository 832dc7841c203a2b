// The 32-bit arithmetic coder of Witten, Neal and Cleary. Its bit-by-bit renormalisation is done
// in one step by counting leading bits, which gives the same stream.
#include "stream.h"

namespace lattice::entropy {
namespace {

constexpr uint32_t kQuarter = 1u << 30;
constexpr uint32_t kHalf = 1u << 31;

// The leading bits that leave the interval after a symbol.
struct Shifted {
  uint32_t low;   // The lower bound before the shift.
  int settled;    // Bits on which both bounds agreed.
  int total;      // Those, and the underflow bits that a later symbol decides.
};

// The interval [low, low + width), always wider than a quarter of 2^32 between symbols. A symbol
// owns at least 2^-16 of it, so no step shifts by more than 18 bits.
struct Window {
  uint32_t low = 0;
  uint64_t width = uint64_t{1} << 32;

  // Returns how far the lower bound moved.
  uint32_t narrow(Interval interval) {
    const uint64_t start = (width * interval.start) >> kScaleBits;
    width = ((width * interval.end) >> kScaleBits) - start;
    low += static_cast<uint32_t>(start);
    return static_cast<uint32_t>(start);
  }

  Shifted renormalize() {
    const uint32_t high = low + static_cast<uint32_t>(width - 1);
    // Past the first differing bit, underflow lasts while low has a 1 and high a 0.
    const uint32_t differing = low ^ high;
    const uint32_t straddling = low & ~high;
    const Shifted shifted{low, __builtin_clz(differing),
                          __builtin_clz(differing & ~(straddling << 1))};
    low = (low << shifted.total) & (kHalf - 1);
    width <<= shifted.total;
    return shifted;
  }

  // The value in the window that ends a stream: two bits, then zeros.
  uint32_t closing_value() const { return low < kQuarter ? kQuarter : kHalf; }
};

class BitWriter {
 public:
  explicit BitWriter(Bytes& bytes) : bytes_(bytes) {}

  // Writes the low `count` (at most 32) bits, most significant first.
  void put(uint64_t bits, int count) {
    buffer_ = buffer_ << count | bits;
    filled_ += count;
    if (filled_ >= 32) drain();
  }

  // Writes `bits`, with `pending` copies of the opposite of its first bit after that bit.
  void put_resolving(uint32_t bits, int count, uint64_t pending) {
    if (pending + count <= 32) {
      // Adding a run of ones turns a leading 1 into 10..0 and a leading 0 into 01..1.
      const uint64_t ones = ((uint64_t{1} << pending) - 1) << (count - 1);
      put(bits + ones, count + static_cast<int>(pending));
      return;
    }
    const uint32_t first = bits >> (count - 1);
    put(first, 1);
    for (; pending > 0; --pending) put(first ^ 1, 1);
    put(bits ^ (first << (count - 1)), count - 1);
  }

  void finish() {
    put(0, -filled_ & 7);
    drain();
  }

 private:
  void drain() {
    for (; filled_ >= 8; filled_ -= 8) {
      bytes_.push_back(static_cast<uint8_t>(buffer_ >> (filled_ - 8)));
    }
  }

  Bytes& bytes_;
  uint64_t buffer_ = 0;
  int filled_ = 0;
};

// Reads zeros past the end.
class BitReader {
 public:
  explicit BitReader(ByteView bytes) : bytes_(bytes) {}

  // The next `count` (at most 32) bits.
  uint32_t take(int count) {
    const size_t at = position_ / 8;
    uint64_t word = 0;
    if (at + 8 <= bytes_.size) {
      const uint8_t* next = bytes_.data + at;
      word = uint64_t{next[0]} << 56 | uint64_t{next[1]} << 48 | uint64_t{next[2]} << 40 |
             uint64_t{next[3]} << 32 | uint64_t{next[4]} << 24 | uint64_t{next[5]} << 16 |
             uint64_t{next[6]} << 8 | uint64_t{next[7]};
    } else {
      for (size_t i = at; i < at + 8; ++i) {
        word = word << 8 | (i < bytes_.size ? bytes_.data[i] : 0);
      }
    }
    const uint64_t window = (word << (position_ % 8)) >> 32;
    position_ += count;
    return static_cast<uint32_t>(window >> (32 - count));
  }

  uint64_t position() const { return position_; }

 private:
  ByteView bytes_;
  uint64_t position_ = 0;
};

}  // namespace

Bytes range_encode(Tables& tables, const int32_t* symbols) {
  Bytes stream = begin_stream(Coder::kRange, tables);
  BitWriter writer(stream);
  Window window;
  uint64_t pending = 0;
  tables.for_each([&](size_t index, CdfRow row) {
    window.narrow(checked_interval(row, symbols, index));
    const Shifted shifted = window.renormalize();
    if (shifted.settled > 0) {
      writer.put_resolving(shifted.low >> (32 - shifted.settled), shifted.settled, pending);
      pending = 0;
    }
    pending += shifted.total - shifted.settled;
  });
  writer.put_resolving(window.closing_value() >> 30, 2, pending);
  writer.finish();
  return stream;
}

void range_decode(Tables& tables, ByteView stream, int32_t* symbols) {
  const ByteView payload = open_stream(Coder::kRange, tables, stream);
  BitReader reader(payload);
  Window window;
  // The coded value minus window.low. It stays below the width whatever the bytes are.
  uint32_t offset = reader.take(32);
  tables.for_each([&](size_t index, CdfRow row) {
    const uint64_t slot = (((uint64_t{offset} + 1) << kScaleBits) - 1) / window.width;
    const uint32_t symbol = row.find(static_cast<uint32_t>(slot));
    symbols[index] = static_cast<int32_t>(symbol);
    offset -= window.narrow(row.interval(symbol));
    const int shift = window.renormalize().total;
    offset = offset << shift | reader.take(shift);
  });

  // Accept only the very bytes that encoding these symbols gives. No such stream is a prefix of
  // another, so every truncation is caught. The encoder wrote 2 of the 32 bits in the window.
  const uint64_t expected_size = (reader.position() - 30 + 7) / 8;
  if (payload.size < expected_size) throw_truncated(Coder::kRange);
  if (payload.size > expected_size) throw_trailing(Coder::kRange, payload.size - expected_size);
  if (window.low + offset != window.closing_value()) throw_corrupt(Coder::kRange);
}

}  // namespace lattice::entropy
