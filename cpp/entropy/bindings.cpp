// mlx_lattice.backend._entropy: the coders over NumPy buffers. It does not link to MLX, so it
// loads whichever MLX is installed.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "coders.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace lattice::entropy;

namespace {

template <typename T, int Rank>
using Buffer = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Probabilities = Buffer<const float, 2>;
using Cdf = Buffer<const uint16_t, 2>;

Tables open_tables(const Probabilities& table) {
  return Tables::from_probabilities(table.data(), table.shape(0), table.shape(1));
}

Tables open_tables(const Cdf& table) {
  return Tables::from_cdf(table.data(), table.shape(0), std::max<size_t>(table.shape(1), 1) - 1);
}

void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

template <typename Table, auto Encode>
nb::bytes encode(const Table& table, const Buffer<const int32_t, 1>& symbols) {
  require(symbols.shape(0) == table.shape(0), "symbols needs one entry per row of the table.");
  Bytes stream;
  {
    nb::gil_scoped_release unlocked;
    Tables tables = open_tables(table);
    stream = Encode(tables, symbols.data());
  }
  return nb::bytes(stream.data(), stream.size());
}

template <typename Table, auto Decode>
void decode(const Table& table, const nb::bytes& stream, const Buffer<int32_t, 1>& symbols) {
  require(symbols.shape(0) == table.shape(0), "symbols needs one entry per row of the table.");
  const ByteView bytes{static_cast<const uint8_t*>(stream.data()), stream.size()};
  nb::gil_scoped_release unlocked;
  Tables tables = open_tables(table);
  Decode(tables, bytes, symbols.data());
}

void fill_cdf(const Probabilities& table, const Buffer<uint16_t, 2>& cdf) {
  require(cdf.shape(0) == table.shape(0) && cdf.shape(1) == table.shape(1) + 1,
          "cdf needs the table's rows and one more column.");
  nb::gil_scoped_release unlocked;
  Tables tables = open_tables(table);
  write_cdf(tables, cdf.data());
}

template <typename Table>
void bind_coders(nb::module_& module) {
  const auto table = "table"_a.noconvert();
  const auto symbols = "symbols"_a.noconvert();
  module.def("range_encode", encode<Table, range_encode>, table, symbols);
  module.def("rans_encode", encode<Table, rans_encode>, table, symbols);
  module.def("range_decode", decode<Table, range_decode>, table, "stream"_a, symbols);
  module.def("rans_decode", decode<Table, rans_decode>, table, "stream"_a, symbols);
}

}  // namespace

NB_MODULE(_entropy, module) {
  module.def("fill_cdf", fill_cdf, "table"_a.noconvert(), "cdf"_a.noconvert());
  bind_coders<Probabilities>(module);
  bind_coders<Cdf>(module);
}
