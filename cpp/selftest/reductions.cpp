// Segments, norms and activations against their definitions, and gradients against differences.
#include "kernels/reductions.h"

#include <cmath>

#include "selftest/check.h"

namespace lattice::selftest {
namespace {

constexpr double kEps = 1e-3, kStep = 1e-5;

void check_segments(const Machine& machine, int channels, Dtype dtype, bool is_weighted) {
  constexpr int kRows = 50, kSegments = 700;
  Ints offsets{0};
  for (int at = 0; at < kSegments; ++at)
    offsets.push_back(offsets.back() + (at == 37 ? 2500 : random_below(5)));
  Ints sources(offsets.back());
  std::vector<float> weights(sources.size());
  for (int32_t& source : sources) source = std::max(random_below(kRows + 9) - 9, -1);
  for (float& weight : weights) weight = is_weighted ? 0.5f + random_below(8) : 1;
  const Segments plain{offsets.data(), sources.data(), is_weighted ? weights.data() : nullptr,
                       kSegments};
  const auto order = std::make_shared<Buffer<int32_t>>(kSegments);
  for (int at = 0; at < kSegments; ++at) (*order)[at] = at * 3 % kSegments;
  const OrderedSegments ordered(machine, plain, order);

  const Array values(kRows, channels, dtype), payload(kRows, channels);
  Array narrow(kSegments, channels, dtype), matched(kSegments, channels);
  for (Reduction mode : {Reduction::sum, Reduction::mean, Reduction::max, Reduction::match}) {
    Array& out = mode == Reduction::match ? matched : narrow;
    SegmentReduction job{values, plain, mode, {}, {}, out};
    if (mode == Reduction::match) job.wanted = narrow, job.payload = payload;
    if (channels % 2) job.segments = ordered.view(), job.rows = order->data();
    out.check("segment_reduce", machine, [&](const Machine& on) { segment_reduce(on, job); },
              [&](int64_t segment, int c) {
      double total = 0, weight = 0, largest = -INFINITY, carried = 0;
      for (int entry = offsets[segment]; entry < offsets[segment + 1]; ++entry) {
        if (sources[entry] < 0) continue;
        const double value = values(sources[entry], c);
        total += value * weights[entry];
        weight += weights[entry];
        largest = std::max(largest, value);
        if (value == narrow(segment, c)) carried += payload(sources[entry], c);
      }
      if (mode == Reduction::match) return carried;
      return weight == 0              ? 0
             : mode == Reduction::sum ? total
             : mode == Reduction::max ? largest
                                      : total / weight;
    });
  }
}

void check_channels(const Machine& machine, int rows, int channels, Dtype dtype) {
  const Array cotangent(rows, channels, dtype), gate(rows, channels, dtype),
      values(rows, channels, dtype);
  const Array vectors(4, channels);
  const auto vector = [&](int index) { return vectors.floats() + index * channels; };
  const ChannelTerms terms{cotangent, gate, values, vector(0), vector(1), vector(2), vector(3)};
  const auto gated = [&](int64_t row, int c) { return gate(row, c) > 0 ? cotangent(row, c) : 0; };
  const auto centered = [&](int64_t row, int c) { return values(row, c) - vectors(0, c); };
  Array out(rows, channels, dtype), sums(2, channels), wide(rows, 2 * channels, dtype);

  out.check("channel_affine", machine, [&](const Machine& on) {
    channel_affine(on, {rows}, values, vector(0), {out, {vector(1), nullptr, gate}});
  }, [&](int64_t row, int c) { return centered(row, c) * vectors(1, c) + gate(row, c); });
  out.check("channel_combine", machine, [&](const Machine& on) {
    channel_combine(on, {rows}, terms, out);
  }, [&](int64_t row, int c) {
    return gated(row, c) * vectors(1, c) + centered(row, c) * vectors(2, c) + vectors(3, c);
  });
  sums.check("channel_sums", machine, [&](const Machine& on) {
    channel_sums(on, {rows}, terms, sums.floats(), sums.floats() + channels);
  }, [&](int64_t which, int c) {
    double total = 0;
    for (int row = 0; row < rows; ++row) total += gated(row, c) * (which ? centered(row, c) : 1);
    return total;
  });
  sums.check("channel_moments", machine, [&](const Machine& on) {
    channel_moments(on, {rows}, values, sums.floats(), sums.floats() + channels);
  }, [&](int64_t which, int c) {
    double mean = 0, square = 0;
    for (int row = 0; row < rows; ++row)
      mean += values(row, c) / rows, square += values(row, c) * values(row, c) / rows;
    return which ? square - mean * mean : mean;
  });
  ChannelTerms pair{cotangent, gate};
  pair.addend = values;
  out.check("a gated sum", machine, [&](const Machine& on) {
    channel_combine(on, {rows}, pair, out);
  }, [&](int64_t row, int c) { return gate(row, c) > 0 ? cotangent(row, c) + values(row, c) : 0; });
  Ints picks(rows);
  for (int32_t& pick : picks) pick = random_below(rows);
  out.check("take_rows", machine, [&](const Machine& on) {
    take_rows(on, values, picks.data(), out);
  }, [&](int64_t row, int c) { return values(picks[row], c); });
  const Matrix parts[] = {values, gate};
  wide.check("concatenate", machine, [&](const Machine& on) {
    concatenate(on, parts, wide);
  }, [&](int64_t row, int c) { return c < channels ? values(row, c) : gate(row, c - channels); });
}

// With unit variance and a zero center, whatever the values' own are, and then a ReLU.
void check_batch_norm(const Machine& machine, int channels, Dtype dtype) {
  constexpr int kRows = 9;
  const Array cotangent(kRows, channels, dtype), values(kRows, channels, dtype), line(2, channels);
  const std::vector<float> variance(channels, 1 - kEps);
  ChannelTerms terms{cotangent, {}, values, nullptr, line.floats()};
  terms.gate_shift = line.floats() + channels;
  const auto gated = [&](int64_t row, int c) {
    return values(row, c) * line(0, c) + line(1, c) > 0 ? cotangent(row, c) : 0;
  };
  const auto total = [&](int64_t of_shift, int c) {
    double sum = 0;
    for (int row = 0; row < kRows; ++row) sum += gated(row, c) * (of_shift ? 1 : values(row, c));
    return sum;
  };
  Array out(kRows, channels, dtype), sums(2, channels);
  const auto kernel = [&](const Machine& on) {
    batch_norm_gradient(on, terms, variance.data(), kEps,
                        {out, sums.floats(), sums.floats() + channels});
  };
  sums.check("batch norm's parameter gradients", machine, kernel, total);
  out.check("batch norm's gradient", machine, kernel, [&](int64_t row, int c) {
    return line(0, c) * (gated(row, c) - (values(row, c) * total(0, c) + total(1, c)) / kRows);
  });
}

void check_cross_entropy(const Machine& machine, int classes, Dtype dtype, bool has_labels) {
  constexpr int kRows = 4;
  const Array logits(kRows, classes, dtype), shares(kRows, classes), cotangent(kRows, 1);
  const int32_t labels[kRows] = {0, classes - 1, -1, classes / 2};
  const auto share = [&](int64_t row, int c) {
    return has_labels ? c == labels[row] : shares(row, c);
  };
  const auto over_classes = [&](const auto& term) {
    double total = 0;
    for (int c = 0; c < classes; ++c) total += term(c);
    return total;
  };
  const auto surprise = [&](int64_t row, int own) {
    return std::log(over_classes([&](int c) { return std::exp(logits(row, c)); })) -
           logits(row, own);
  };
  Array losses(kRows, 1), of_logits(kRows, classes, dtype), of_shares(kRows, classes);
  LossTerms terms{
      logits,   has_labels ? Matrix{} : shares, labels, losses.floats(), nullptr, of_logits,
      of_shares};
  const auto kernel = [&](const Machine& on) { cross_entropy(on, terms); };
  losses.check("cross_entropy", machine, kernel, [&](int64_t row, int) {
    return over_classes([&](int c) { return share(row, c) * surprise(row, c); });
  });
  terms.cotangent = cotangent.floats();
  of_logits.check("its gradient", machine, kernel, [&](int64_t row, int own) {
    const double mass = over_classes([&](int c) { return share(row, c); });
    return cotangent(row, 0) * (mass * std::exp(-surprise(row, own)) - share(row, own));
  });
  if (has_labels) return;
  of_shares.check("its gradient by the shares", machine, kernel,
                  [&](int64_t row, int c) { return cotangent(row, 0) * surprise(row, c); });
}

void check_curves(const Machine& machine, int channels, Dtype dtype) {
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const std::function<double(double)> curves[] = {sigmoid, [&](double x) {
    return x * sigmoid(0.25 * x);
  }, [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }, [](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  }, [](double x) { return x < 0 ? 0.25 * x : x; }};
  const Array values(3, channels, dtype), cotangent(3, channels, dtype);
  Array out(3, channels, dtype);
  for (const auto& curve : curves) {
    CurveTerms terms{static_cast<Curve>(&curve - curves), 0.25f, values, {}, out};
    const auto kernel = [&](const Machine& on) { apply_curve(on, terms); };
    out.check("a curve", machine, kernel,
              [&](int64_t row, int c) { return curve(values(row, c)); });
    terms.cotangent = cotangent;
    out.check("a curve's slope", machine, kernel, [&](int64_t row, int c) {
      return cotangent(row, c) * (curve(values(row, c) + kStep / 100) - curve(values(row, c))) /
             (kStep / 100);
    });
  }
}

// Row r is in item r % items. With as many items as rows and one group, this is a row norm.
void check_norm(const Machine& machine, int items, int groups, int channels, bool centered,
                Dtype dtype) {
  constexpr int kRows = 13;
  const Array values(kRows, channels, dtype), cotangent(kRows, channels, dtype),
      affine(2, channels);
  Ints keys(kRows), offsets(items + 1), sources(kRows);
  for (int row = 0; row < kRows; ++row) keys[row] = row % items;
  group_by(keys, items, offsets.data(), sources.data());
  const float *scale = affine.floats(), *shift = scale + channels;
  const RowNorm by_row{values, scale, shift, kEps, centered};
  const GroupNorm by_group{values, scale,  shift,
                           kEps,   groups, {offsets.data(), sources.data(), nullptr, items}};

  // With one value moved by `step`: that value standardised, and its group's part of the loss.
  const auto standardize = [&](int64_t own_row, int own, double step) {
    const int size = channels / groups, first = own / size * size;
    const auto sum = [&](const auto& term) {
      double total = 0;
      for (int row = own_row % items; row < kRows; row += items) {
        for (int c = first; c < first + size; ++c) {
          total += term(values(row, c) + step * (row == own_row && c == own),
                        cotangent(row, c) * scale[c]);
        }
      }
      return total;
    };
    const double count = sum([](double, double) { return 1; });
    const double mean = centered * sum([](double x, double) { return x; }) / count;
    const double spread =
        std::sqrt(sum([&](double x, double) { return (x - mean) * (x - mean); }) / count + kEps);
    return std::pair((values(own_row, own) - mean) / spread,
                     sum([&](double x, double weight) { return (x - mean) / spread * weight; }));
  };

  Array out(kRows, channels, dtype), sums(2, channels);
  out.check("a norm", machine, [&](const Machine& on) {
    items == kRows ? normalize_rows(on, by_row, out) : normalize_groups(on, by_group, out);
  }, [&](int64_t row, int c) { return standardize(row, c, 0).first * scale[c] + shift[c]; });
  const auto backward = [&](const Machine& on) {
    const NormGradients gradients{out, sums.floats(), sums.floats() + channels};
    if (items == kRows) normalize_rows_gradient(on, by_row, cotangent, gradients);
    else normalize_groups_gradient(on, by_group, cotangent, gradients);
  };
  out.check("a norm's gradient", machine, backward, [&](int64_t row, int c) {
    return (standardize(row, c, kStep).second - standardize(row, c, -kStep).second) / (2 * kStep);
  });
  sums.check("a norm's parameter gradients", machine, backward, [&](int64_t which, int c) {
    double total = 0;
    for (int row = 0; row < kRows; ++row)
      total += cotangent(row, c) * (which ? 1 : standardize(row, c, 0).first);
    return total;
  });
}

}  // namespace

void check_reductions(const Machine& machine) {
  for (Dtype dtype : kDtypes) {
    for (int channels : {3, 32, 55}) {
      check_segments(machine, channels, dtype, channels > 3);
      check_channels(machine, 70, channels, dtype);
      check_curves(machine, channels, dtype);
      check_batch_norm(machine, channels, dtype);
      for (bool has_labels : {false, true})
        check_cross_entropy(machine, channels, dtype, has_labels);
    }
    for (bool centered : {false, true}) check_norm(machine, 13, 1, 21, centered, dtype);
    for (int items : {2, 12}) check_norm(machine, items, 3, 21, true, dtype);
  }
  check_segments(machine, 243, Dtype::float32, false);
  check_channels(machine, 3000, 33, Dtype::float32);
}

}  // namespace lattice::selftest
