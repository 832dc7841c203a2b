// Each item is a batch normalisation of its own rows, with the moments pooled over each group.
#include <cmath>
#include <numeric>

#include "kernels/products.h"
#include "kernels/reductions.h"

namespace lattice {
namespace {

// Replace each channel's value by the mean over its group.
void pool_groups(std::vector<double>& values, int groups) {
  const size_t size = values.size() / groups;
  for (auto group = values.begin(); group != values.end(); group += size) {
    std::fill_n(group, size, std::accumulate(group, group + size, 0.0) / size);
  }
}

// By channel: the group's mean, 1 / its deviation, and that times the scale.
struct Standardizer {
  std::vector<float> center, inverse, gain;

  Standardizer(const Machine& machine, const GroupNorm& norm, RowSet rows)
      : center(norm.values.columns), inverse(center), gain(center) {
    const size_t columns = center.size();
    std::vector<float> means(columns), variances(columns);
    channel_moments(machine, rows, norm.values, means.data(), variances.data());
    std::vector<double> mean(means.begin(), means.end()), variance(columns);
    pool_groups(mean, norm.groups);
    for (size_t c = 0; c < columns; ++c)
      variance[c] = variances[c] + std::pow(means[c] - mean[c], 2);
    pool_groups(variance, norm.groups);
    for (size_t c = 0; c < columns; ++c) {
      center[c] = static_cast<float>(mean[c]);
      inverse[c] = static_cast<float>(1 / std::sqrt(variance[c] + norm.eps));
      gain[c] = norm.scale ? inverse[c] * norm.scale[c] : inverse[c];
    }
  }
};

// Call body(machine, item, rows) on each item that has rows. Threads take whole items if there are
// many, and otherwise share each.
template <typename Body>
void for_items(const Machine& machine, const Segments& items, const Body& body) {
  const Machine single{machine.simd, 1};
  const bool many = items.count >= 4 * machine.threads;
  (many ? machine : single).for_each(items.count, [&](int64_t item) {
    const RowSet rows{items.offsets[item + 1] - items.offsets[item], items.offsets[item],
                      items.sources};
    if (rows.count) body(many ? single : machine, item, rows);
  });
}

}  // namespace

void normalize_groups(const Machine& all, const GroupNorm& norm, const Matrix& out) {
  for_items(all, norm.items, [&](const Machine& machine, int64_t, RowSet rows) {
    const Standardizer unit(machine, norm, rows);
    channel_affine(machine, rows, norm.values, unit.center.data(),
                   {out, {unit.gain.data(), norm.shift, {}}});
  });
}

void normalize_groups_gradient(const Machine& all, const GroupNorm& norm, const Matrix& cotangent,
                               const NormGradients& out) {
  const int64_t columns = cotangent.columns, items = norm.items.count;
  std::vector<float> of_shift(items * columns), of_scale(of_shift);
  for_items(all, norm.items, [&](const Machine& machine, int64_t item, RowSet rows) {
    const Standardizer unit(machine, norm, rows);
    float *total = &of_shift[item * columns], *spread = &of_scale[item * columns];
    channel_sums(machine, rows, {cotangent, {}, norm.values, unit.center.data()}, total, spread);
    std::vector<double> drift(columns), along(columns);
    for (int64_t c = 0; c < columns; ++c) {
      spread[c] *= unit.inverse[c];
      drift[c] = -double{total[c]} * unit.gain[c] / rows.count;
      along[c] = -double{spread[c]} * unit.gain[c] * unit.inverse[c] / rows.count;
    }
    pool_groups(drift, norm.groups);
    pool_groups(along, norm.groups);
    const std::vector<float> shift(drift.begin(), drift.end()), slope(along.begin(), along.end());
    channel_combine(machine, rows,
                    {cotangent,
                     {},
                     norm.values,
                     unit.center.data(),
                     unit.gain.data(),
                     slope.data(),
                     shift.data()},
                    out.values);
  });
  add_partial_sums(all, of_shift.data(), items, columns, out.shift);
  add_partial_sums(all, of_scale.data(), items, columns, out.scale);
}

}  // namespace lattice
