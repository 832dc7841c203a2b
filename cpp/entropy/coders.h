// The range and rANS coders. Bad input throws std::invalid_argument.
//
// `symbols` has tables.rows() entries. Nothing is sized by what a stream says of itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cdf.h"

namespace lattice::entropy {

using Bytes = std::vector<uint8_t>;

struct ByteView {
  const uint8_t* data;
  size_t size;
};

Bytes range_encode(Tables& tables, const int32_t* symbols);
void range_decode(Tables& tables, ByteView stream, int32_t* symbols);

Bytes rans_encode(Tables& tables, const int32_t* symbols);
void rans_decode(Tables& tables, ByteView stream, int32_t* symbols);

}  // namespace lattice::entropy
