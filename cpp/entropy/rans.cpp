// Byte-wise range asymmetric numeral systems, with the state in [2^23, 2^31).
#include "stream.h"

namespace lattice::entropy {
namespace {

constexpr uint32_t kStateFloor = 1u << 23;
constexpr uint32_t kStateCeiling = kStateFloor << 8;

struct Slots {
  uint16_t start;
  uint16_t count;
};

}  // namespace

Bytes rans_encode(Tables& tables, const int32_t* symbols) {
  // Symbols are encoded last to first, but memory is read faster the other way.
  std::vector<Slots> slots(tables.rows());
  tables.for_each([&](size_t index, CdfRow row) {
    const Interval interval = checked_interval(row, symbols, index);
    slots[index] = {static_cast<uint16_t>(interval.start),
                    static_cast<uint16_t>(interval.end - interval.start)};
  });

  // A symbol sheds at most two bytes. Each is stored, and kept only if it was due.
  Bytes shed(2 * slots.size() + 1);
  uint8_t* const end = shed.data() + shed.size();
  uint8_t* front = end;
  uint32_t state = kStateFloor;
  for (auto symbol = slots.rbegin(); symbol != slots.rend(); ++symbol) {
    const uint32_t count = symbol->count;
    const uint32_t limit = (kStateCeiling >> kScaleBits) * count;
    const int due = (state >= limit) + ((state >> 8) >= limit);
    front[-1] = static_cast<uint8_t>(state);
    front[-2] = static_cast<uint8_t>(state >> 8);
    front -= due;
    state >>= 8 * due;
    state = (state / count << kScaleBits) + state % count + symbol->start;
  }

  Bytes stream = begin_stream(Coder::kRans, tables);
  append_u32(stream, state);
  stream.insert(stream.end(), front, end);
  return stream;
}

void rans_decode(Tables& tables, ByteView stream, int32_t* symbols) {
  const ByteView payload = open_stream(Coder::kRans, tables, stream);
  if (payload.size < 4) throw_truncated(Coder::kRans);
  uint32_t state = read_u32(payload.data);
  if (state < kStateFloor || state >= kStateCeiling) throw_corrupt(Coder::kRans);

  const size_t last = payload.size - 1;
  size_t position = 4;
  tables.for_each([&](size_t index, CdfRow row) {
    const uint32_t slot = state & (kScale - 1);
    const uint32_t symbol = row.find(slot);
    const Interval interval = row.interval(symbol);
    symbols[index] = static_cast<int32_t>(symbol);
    state = (interval.end - interval.start) * (state >> kScaleBits) + slot - interval.start;

    // Two bytes are always read, from inside the stream; an overrun is reported after the loop.
    const uint32_t next = uint32_t{payload.data[std::min(position, last)]} << 8 |
                          payload.data[std::min(position + 1, last)];
    const int due = (state < kStateFloor) + (state < (kStateFloor >> 8));
    state = state << (8 * due) | next >> (16 - 8 * due);
    position += due;
  });

  if (position > payload.size) throw_truncated(Coder::kRans);
  if (position < payload.size) throw_trailing(Coder::kRans, payload.size - position);
  if (state != kStateFloor) throw_corrupt(Coder::kRans);
}

}  // namespace lattice::entropy
