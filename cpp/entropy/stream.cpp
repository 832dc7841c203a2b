#include "stream.h"

#include <stdexcept>
#include <string>
#include <string_view>

namespace lattice::entropy {
namespace {

constexpr size_t kMagicBytes = 10;
constexpr size_t kVersionAt = 8;  // The magic ends in a two-digit version.
constexpr size_t kHeaderBytes = kMagicBytes + 8;

std::string_view magic(Coder coder) { return coder == Coder::kRange ? "MLXGERNG01" : "MLXGERNS01"; }

std::string name(Coder coder) { return coder == Coder::kRange ? "range" : "rANS"; }

[[noreturn]] void fail(Coder coder, const std::string& fault) {
  throw std::invalid_argument("the " + name(coder) + " stream " + fault);
}

[[noreturn]] void throw_wrong_magic(Coder coder, std::string_view found) {
  const std::string_view expected = magic(coder);
  const Coder other = coder == Coder::kRange ? Coder::kRans : Coder::kRange;
  if (found == magic(other)) {
    fail(coder, "has the magic of a " + name(other) + " stream; use the " + name(other) +
                    " decoder.");
  }
  if (found.size() == kMagicBytes &&
      found.substr(0, kVersionAt) == expected.substr(0, kVersionAt) &&
      found.find_first_not_of("0123456789", kVersionAt) == found.npos && found > expected) {
    fail(coder, "has magic " + std::string(found) + ", format version " +
                    std::string(found.substr(kVersionAt)) +
                    "; this release reads version 01. Upgrade mlx-lattice.");
  }
  fail(coder, "has the wrong magic: it does not start with " + std::string(expected) + ".");
}

constexpr const char* kOtherTables = ", or was encoded with other probabilities.";

}  // namespace

void append_u32(Bytes& bytes, uint32_t value) {
  for (int shift = 0; shift < 32; shift += 8) bytes.push_back(static_cast<uint8_t>(value >> shift));
}

uint32_t read_u32(const uint8_t* bytes) {
  uint32_t value = 0;
  for (int i = 0; i < 4; ++i) value |= static_cast<uint32_t>(bytes[i]) << (8 * i);
  return value;
}

Bytes begin_stream(Coder coder, const Tables& tables) {
  const std::string_view text = magic(coder);
  Bytes bytes(text.begin(), text.end());
  append_u32(bytes, static_cast<uint32_t>(tables.rows()));
  append_u32(bytes, tables.alphabet());
  return bytes;
}

ByteView open_stream(Coder coder, const Tables& tables, ByteView stream) {
  const std::string_view found(reinterpret_cast<const char*>(stream.data),
                               std::min(stream.size, kMagicBytes));
  if (found != magic(coder).substr(0, found.size())) throw_wrong_magic(coder, found);
  if (stream.size < kHeaderBytes) {
    fail(coder, "is truncated: it has " + std::to_string(stream.size) +
                    " bytes, and the magic and header alone take 18.");
  }
  const uint32_t rows = read_u32(stream.data + kMagicBytes);
  const uint32_t alphabet = read_u32(stream.data + kMagicBytes + 4);
  if (rows != tables.rows() || alphabet != tables.alphabet()) {
    fail(coder, "header does not match the table: it declares " + std::to_string(rows) +
                    " symbols from an alphabet of " + std::to_string(alphabet) +
                    ", the table describes " + std::to_string(tables.rows()) + " from " +
                    std::to_string(tables.alphabet()) + ". Pass the table that encoded it.");
  }
  return {stream.data + kHeaderBytes, stream.size - kHeaderBytes};
}

void throw_truncated(Coder coder) { fail(coder, std::string("is truncated") + kOtherTables); }

void throw_trailing(Coder coder, size_t extra_bytes) {
  fail(coder, "has " + std::to_string(extra_bytes) + " trailing bytes" + kOtherTables);
}

void throw_corrupt(Coder coder) {
  fail(coder, std::string("is corrupt or truncated") + kOtherTables);
}

void throw_bad_symbol(size_t index, int32_t symbol, uint32_t alphabet) {
  throw std::invalid_argument("symbols[" + std::to_string(index) + "] is " +
                              std::to_string(symbol) + ", outside the alphabet 0.." +
                              std::to_string(alphabet - 1) + ".");
}

}  // namespace lattice::entropy
