// What both coders share: the stream header, and the errors.
#pragma once

#include "coders.h"

namespace lattice::entropy {

enum class Coder { kRange, kRans };

// A new stream: magic, symbol count and alphabet size.
Bytes begin_stream(Coder coder, const Tables& tables);

// Checks the header against `tables` and returns what follows it.
ByteView open_stream(Coder coder, const Tables& tables, ByteView stream);

void append_u32(Bytes& bytes, uint32_t value);
uint32_t read_u32(const uint8_t* bytes);

[[noreturn]] void throw_truncated(Coder coder);
[[noreturn]] void throw_trailing(Coder coder, size_t extra_bytes);
[[noreturn]] void throw_corrupt(Coder coder);
[[noreturn]] void throw_bad_symbol(size_t index, int32_t symbol, uint32_t alphabet);

inline Interval checked_interval(CdfRow row, const int32_t* symbols, size_t index) {
  const int32_t symbol = symbols[index];
  if (static_cast<uint32_t>(symbol) >= row.alphabet) throw_bad_symbol(index, symbol, row.alphabet);
  return row.interval(static_cast<uint32_t>(symbol));
}

}  // namespace lattice::entropy
