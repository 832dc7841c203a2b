// Round trips and damaged streams without Python or MLX, for sanitizers and other processors.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>

#include "coders.h"

using namespace lattice::entropy;

namespace {

struct Coder {
  Bytes (*encode)(Tables&, const int32_t*);
  void (*decode)(Tables&, ByteView, int32_t*);
  Bytes known_payload;
};

void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "entropy self-test failed: %s\n", what);
  std::exit(1);
}

// A stream is refused, or is exactly the encoding of what it decodes to.
bool accepts(const Coder& coder, Tables& tables, const Bytes& stream) {
  std::vector<int32_t> symbols(tables.rows());
  try {
    coder.decode(tables, {stream.data(), stream.size()}, symbols.data());
  } catch (const std::invalid_argument&) {
    return false;
  }
  expect(coder.encode(tables, symbols.data()) == stream, "an accepted stream encodes back");
  return true;
}

void check_known_stream(const Coder& coder) {
  const float probabilities[] = {.4f, .3f, .2f, .1f, .1f, .2f, .3f, .4f, .25f, .25f, .25f, .25f};
  const int32_t symbols[] = {0, 3, 2};
  Tables tables = Tables::from_probabilities(probabilities, 3, 4);
  const Bytes stream = coder.encode(tables, symbols);
  expect(Bytes(stream.begin() + 18, stream.end()) == coder.known_payload, "known bytes");
}

void check_random_stream(const Coder& coder, std::mt19937& random) {
  const size_t alphabet = 2 + random() % (random() % 8 ? 20 : 3000);
  const size_t rows = random() % (alphabet > 100 ? 8 : 300);
  std::vector<float> probabilities(rows * alphabet);
  for (float& p : probabilities) p = random() % 3 ? (random() % 1000) / (300.f * alphabet) : 0.f;
  std::vector<int32_t> symbols(rows), decoded(rows);
  for (int32_t& symbol : symbols) symbol = static_cast<int32_t>(random() % alphabet);

  Tables tables = Tables::from_probabilities(probabilities.data(), rows, alphabet);
  const Bytes stream = coder.encode(tables, symbols.data());
  std::vector<uint16_t> cdf(rows * (alphabet + 1));
  write_cdf(tables, cdf.data());
  Tables stored = Tables::from_cdf(cdf.data(), rows, alphabet);
  coder.decode(stored, {stream.data(), stream.size()}, decoded.data());
  expect(decoded == symbols, "round trip");

  const Bytes truncated(stream.begin(), stream.end() - 1 - random() % stream.size());
  expect(!accepts(coder, tables, truncated), "a truncated stream is refused");
  Bytes damaged = stream;
  damaged[random() % damaged.size()] ^= static_cast<uint8_t>(1 + random() % 255);
  accepts(coder, tables, damaged);
}

}  // namespace

int main() {
  std::mt19937 random(0);
  for (const Coder& coder : {Coder{range_encode, range_decode, {0x54}},
                             Coder{rans_encode, rans_decode, {0x9c, 0x20, 0x84, 0x0c}}}) {
    check_known_stream(coder);
    for (int trial = 0; trial < 300; ++trial) check_random_stream(coder, random);
  }
  std::puts("entropy self-test passed");
}
