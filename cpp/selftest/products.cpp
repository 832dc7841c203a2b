// Convolutions and their weight gradients against sums over a neighbour table.
#include "kernels/products.h"

#include <cmath>

#include "selftest/check.h"

namespace lattice::selftest {
namespace {

constexpr int kVolume = 5;

// A symmetric kernel over a cloud whose last rows may be padding.
struct Relation {
  Plan plan;
  Ints table;

  Relation(const Machine& machine, int count, int padding)
      : plan(0, kVolume), table(count * kVolume) {
    const Ints cloud = random_cloud(count), stride{1, 1, 1};
    const Ints offsets{-1, 0, 0, 0, 0, -1, 0, 0, 0, 0, 0, 1, 1, 0, 0};
    Rows rows = rows_of(cloud);
    rows.active -= padding;
    const SortedRows sorted(machine, rows);
    plan = plan_from_search(machine, {rows, sorted, rows, sorted, offsets, stride});
    fill_table(machine, plan, true, table.data());
  }

  KernelMap map() const { return {plan, true}; }

  // The sum of term(input row, tap) over the links of one output row.
  template <typename Term>
  double over_taps(int64_t out, const Term& term) const {
    double total = 0;
    for (int tap = 0; tap < kVolume; ++tap) {
      if (const int in = table[out * kVolume + tap]; in >= 0) total += term(in, tap);
    }
    return total;
  }

  // The sum of feats[i][in] * cotangent[o][out] over the links of one tap.
  double over_links(int tap, const Array& feats, int in, const Array& cotangent, int out) const {
    double total = 0;
    for (int64_t row = 0; row < plan.n_out; ++row) {
      const int source = table[row * kVolume + tap];
      if (source >= 0) total += feats(source, in) * cotangent(row, out);
    }
    return total;
  }
};

// value(out, tap, in) is what the weight stands for.
void check_convolution(const Machine& machine, const Relation& relation, const Weight& weight,
                       Dtype dtype, const std::function<double(int, int, int)>& value) {
  const int c_in = weight.in_channels, c_out = weight.out_channels,
            split = c_in > 32 || c_in % 16 ? c_in / 3 : 0;
  const int64_t rows = relation.plan.n_out;
  const Array feats(rows, c_in, dtype), residual(rows, c_out, dtype), scale(1, c_out),
      shift(1, c_out);
  std::vector<Matrix> parts{Matrix(feats).column_range(split, c_in - split)};
  if (split) parts.insert(parts.begin(), Matrix(feats).column_range(0, split));
  std::vector<double> rounded(c_out * kVolume * c_in);
  for (size_t at = 0; at < rounded.size(); ++at) {
    rounded[at] = nearest(value(at / c_in / kVolume, at / c_in % kVolume, at % c_in), dtype);
  }
  const auto activation = static_cast<Activation>(c_out % 3);
  Array out(rows, c_out, dtype);
  out.check("gather_gemm", machine, [&](const Machine& on) {
    gather_gemm(on, parts, weight, relation.map(),
                {out, {scale.floats(), shift.floats(), residual, activation}});
  }, [&](int64_t row, int column) {
    const double total = relation.over_taps(row, [&](int source, int tap) {
      double dot = 0;
      for (int in = 0; in < c_in; ++in)
        dot += feats(source, in) * rounded[(column * kVolume + tap) * c_in + in];
      return dot;
    });
    const double x = total * scale(0, column) + shift(0, column) + residual(row, column);
    if (activation == Activation::silu) return x / (1 + std::exp(-x));
    return activation == Activation::relu ? std::max(x, 0.0) : x;
  });
}

void check_floats(const Machine& machine, const Relation& relation, int c_in, int c_out,
                  Dtype dtype) {
  const int64_t rows = relation.plan.n_out;
  // One weight has its input channels adjacent, and the other its output channels.
  const Array by_output(c_out, kVolume * c_in, dtype), by_input(kVolume * c_in, c_out);
  check_convolution(machine, relation,
                    {c_out, kVolume, c_in, dtype, {by_output.floats(), kVolume * c_in, c_in, 1}},
                    dtype,
                    [&](int out, int tap, int in) { return by_output(out, tap * c_in + in); });
  check_convolution(
      machine, relation,
      {c_out, kVolume, c_in, Dtype::float32, {by_input.floats(), 1, c_in * c_out, c_out}}, dtype,
      [&](int out, int tap, int in) { return by_input(tap * c_in + in, out); });

  const Array feats(rows, c_in, dtype), cotangent(rows, c_out, dtype);
  Array gradient(c_out, kVolume * c_in);
  gradient.check("weight_gradient", machine, [&](const Machine& on) {
    weight_gradient(on, feats, cotangent, relation.map(), gradient.floats());
  }, [&](int64_t out, int at) {
    return relation.over_links(at / c_in, feats, at % c_in, cotangent, out);
  });
}

void check_depthwise(const Machine& machine, const Relation& relation, int channels, Dtype dtype) {
  const int64_t rows = relation.plan.n_out;
  const Array feats(rows, channels, dtype), weight(kVolume, channels, dtype), shift(1, channels);
  Array out(rows, channels, dtype), gradient(kVolume, channels);
  out.check("depthwise", machine, [&](const Machine& on) {
    depthwise(on, feats, weight, relation.map(), shift.floats(), out);
  }, [&](int64_t row, int c) {
    return shift(0, c) +
           relation.over_taps(row, [&](int in, int tap) { return feats(in, c) * weight(tap, c); });
  });
  gradient.check("depthwise_weight_gradient", machine, [&](const Machine& on) {
    depthwise_weight_gradient(on, feats, out, relation.map(), gradient.floats());
  }, [&](int64_t tap, int c) { return relation.over_links(tap, feats, c, out, c); });
}

void check_packed(const Machine& machine, const Relation& relation, int bits, Dtype dtype) {
  constexpr int kIn = 150, kOut = 37, kGroup = 32, kGroups = 5;
  const int codes = 32 / bits, per_tap = kGroups * kGroup / codes;
  std::vector<uint32_t> words(kVolume * per_tap * kOut);
  for (uint32_t& word : words) word = uint32_t(random_below(1 << 16)) << 16 | random_below(1 << 16);
  const Array scales(kVolume * kGroups, kOut, dtype), biases(kVolume * kGroups, kOut, dtype);
  const auto value = [&](int out, int tap, int in) {
    const uint32_t word = words[(tap * per_tap + in / codes) * kOut + out];
    const int code = word >> in % codes * bits & ((1 << bits) - 1),
              group = tap * kGroups + in / kGroup;
    const float scaled = static_cast<float>(code * scales(group, out));
    return nearest(static_cast<float>(scaled + biases(group, out)), dtype);
  };
  Weight weight{kOut,
                kVolume,
                kIn,
                dtype,
                {words.data(), 1, per_tap * kOut, kOut},
                bits,
                kGroup,
                {scales.floats(), 1, kGroups * kOut, kOut},
                {biases.floats(), 1, kGroups * kOut, kOut}};
  check_convolution(machine, relation, weight, Dtype::float32, value);
  std::swap(weight.in_channels, weight.out_channels);
  weight.transposed = true;
  check_convolution(machine, relation, weight, dtype,
                    [&](int out, int tap, int in) { return value(in, tap, out); });
}

// Narrow layers take their own kernels, and copy the rows of a gradient only if those lie far
// apart.
void check_choices(const Machine& machine) {
  static int products, outer_products, copies;
  MicroKernels spy = *machine.simd;
  spy.multiply_narrow = [](const TapProduct&) { ++products; };
  spy.multiply_narrow_outer = [](const NarrowOuterProduct&) { ++outer_products; };
  spy.gather_listed = [](const Matrix&, const int32_t*, const Matrix&) { ++copies; };
  for (int rows : {100, 17000}) {
    products = outer_products = copies = 0;
    const Relation relation(machine, rows, 0);
    const Buffer<float> memory(rows * 16), weight(16 * kVolume * 16);
    std::fill_n(memory.data(), memory.capacity(), 0.0f);
    const Matrix feats = dense_matrix(memory.data(), rows, 16);
    weight_gradient({&spy, 1}, feats, feats, relation.map(), weight.data());
    gather_gemm({&spy, 1}, {&feats, 1},
                {16, kVolume, 16, Dtype::float32, {weight.data(), 80, 16, 1}}, relation.map(),
                {feats, {}});
    expect(products && outer_products, "the narrow kernels are chosen");
    expect(copies == (rows > 100) * 2 * std::ssize(relation.plan.blocks),
           "only far rows are copied");
  }
}

void check_that_the_fullest_slab_goes_first(const Machine& machine) {
  static std::vector<int> batches;
  batches.clear();
  MicroKernels spy = *machine.simd;
  spy.multiply_narrow_outer = [](const NarrowOuterProduct& product) {
    batches.push_back(product.count);
  };
  Ints table(2 * kBlockRows, -1);
  table[0] = table[kBlockRows] = 0, table[kBlockRows + 1] = 1;
  const Array feats(2, 1), cotangent(table.size(), 1), gradient(1, 1);
  weight_gradient({&spy, 1}, feats, cotangent,
                  {plan_from_table(machine, table.data(), table.size(), 1)}, gradient.floats());
  expect(batches == std::vector{2, 1}, "the slab with the most links goes first");
}

}  // namespace

void check_products(const Machine& machine) {
  constexpr std::pair<int, int> kChannels[] = {{1, 1},   {3, 32},  {16, 17}, {33, 47},
                                               {63, 96}, {200, 5}, {9, 130}};
  int rows = 16;
  for (Dtype dtype : kDtypes) {
    for (const auto& [c_in, c_out] : kChannels) {
      ++rows;
      const Relation relation(machine, rows, rows % 2 * 3);
      check_floats(machine, relation, c_in, c_out, dtype);
      check_depthwise(machine, relation, c_in, dtype);
    }
    for (int bits : {4, 8}) check_packed(machine, Relation(machine, 20, 0), bits, dtype);
  }
  // Enough work for several blocks, threads and slabs, and for the weight to be packed.
  const Relation large(machine, 4200, 50);
  check_floats(machine, large, 33, 70, Dtype::float32);
  check_depthwise(machine, large, 131, Dtype::float16);
  // The narrow kernels: whole vectors, read in place, and then rows so far apart that they are
  // copied.
  for (const auto& [c_in, c_out] : {std::pair{16, 32}, {32, 16}, {48, 16}, {24, 32}}) {
    check_floats(machine, Relation(machine, 150, 2), c_in, c_out, Dtype::float32);
  }
  check_floats(machine, Relation(machine, 17000, 0), 2, 3, Dtype::float32);
  check_choices(machine);
  check_that_the_fullest_slab_goes_first(machine);
}

}  // namespace lattice::selftest
