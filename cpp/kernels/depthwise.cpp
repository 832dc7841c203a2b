#include "kernels/products.h"

namespace lattice {
namespace {

constexpr int kSpanRows = 256;
constexpr int kBandColumns = kBlockRows * kTileWidth / kSpanRows;
constexpr int64_t kMostSlabs = 32;

// Each multiply-add here moves its operands through the cache, unlike one in a matrix product.
Machine for_links(const Machine& machine, const Plan& plan, int columns) {
  return machine.for_work(16.0 * plan.link_count() * round_up(columns, kWidthStep));
}

}  // namespace

void depthwise(const Machine& machine, const Matrix& feats, const Matrix& weight,
               const KernelMap& map, const Destination& to) {
  const Plan& plan = map.plan;
  const std::vector<Span> spans = plan.spans(kSpanRows);
  for_links(machine, plan, feats.columns).for_each(spans.size(), [&](int64_t index) {
    const Span& span = spans[index];
    for (int first = 0; first < feats.columns; first += kBandColumns) {
      const int columns = std::min(kBandColumns, feats.columns - first);
      const Sums sums{cleared_sums(), static_cast<int>(round_up(columns, kWidthStep)), span.first,
                      plan.rows(span.block)};
      for (int tap = 0; tap < plan.volume; ++tap) {
        const Matrix factors = weight.row_range(map.weight_tap(tap), 1).column_range(first, columns);
        machine.simd->multiply_depthwise(feats.column_range(first, columns), plan.links(span, tap),
                                         factors, sums);
      }
      machine.simd->finish(sums, span.last - span.first,
                           {to.out.column_range(first, columns), to.epilogue.column_range(first, columns)});
    }
  });
}

void depthwise_weight_gradient(const Machine& machine, const Matrix& feats, const Matrix& cotangent,
                               const KernelMap& map, float* out) {
  const Plan& plan = map.plan;
  const std::vector<Span> spans = plan.spans(kSpanRows);
  const int64_t slabs = std::min(kMostSlabs, static_cast<int64_t>(spans.size()));
  const int64_t columns = feats.columns, size = plan.volume * columns;
  std::vector<float> partials(slabs * size);
  for_links(machine, plan, feats.columns).for_each(slabs, [&](int64_t slab) {
    for (size_t at = spans.size() * slab / slabs; at < spans.size() * (slab + 1) / slabs; ++at) {
      for (int tap = 0; tap < plan.volume; ++tap) {
        machine.simd->correlate_depthwise(feats, cotangent, plan.links(spans[at], tap),
                                          plan.rows(spans[at].block),
                                          &partials[slab * size + map.weight_tap(tap) * columns]);
      }
    }
  });
  add_partial_sums(machine, partials.data(), slabs, size, out);
}

}  // namespace lattice
