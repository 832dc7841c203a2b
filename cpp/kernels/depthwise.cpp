#include <utility>

#include "kernels/products.h"

namespace lattice {
namespace {

constexpr int kSpanRows = 256;
constexpr int64_t kMostSlabs = 32;

// Each multiply-add here moves its operands through the cache, unlike one in a matrix product.
Machine for_links(const Machine& machine, const Plan& plan, int columns) {
  return machine.for_work(16.0 * plan.link_count() * round_up(columns, kWidthStep));
}

}  // namespace

// A span's links are regrouped by output row, so that each row's sum stays in registers.
void depthwise(const Machine& machine, const Matrix& feats, const Matrix& weight,
               const KernelMap& map, const float* shift, const Matrix& out) {
  const Plan& plan = map.plan;
  const std::vector<Span> spans = plan.spans(kSpanRows);
  for_links(machine, plan, feats.columns).for_each(spans.size(), [&](int64_t index) {
    const Span& span = spans[index];
    const int rows = span.last - span.first;
    // Each offset starts one row early, and reaches its place as its row fills.
    int32_t offsets[kSpanRows + 1] = {};
    std::vector<Links> by_tap(plan.volume);
    for (int tap = 0; tap < plan.volume; ++tap) {
      const Links links = by_tap[tap] = plan.links(span, tap);
      for (int i = 0; i < links.count; ++i) ++offsets[1 + links.slots[i] - span.first];
    }
    int32_t total = 0;
    for (int row = 1; row <= rows; ++row) total += std::exchange(offsets[row], total);

    thread_local Buffer<int32_t> kept;
    const Scratch memory(kept, size_t{2} * total + kReduceLookahead);
    int32_t *taps = memory.data(), *sources = taps + total;
    std::fill_n(sources + total, kReduceLookahead, 0);
    for (int tap = 0; tap < plan.volume; ++tap) {
      const Links links = by_tap[tap];
      const int weight_tap = map.weight_tap(tap);
      for (int i = 0; i < links.count; ++i) {
        const int32_t at = offsets[1 + links.slots[i] - span.first]++;
        sources[at] = links.sources[i];
        taps[at] = weight_tap;
      }
    }
    machine.simd->reduce({feats,
                          {offsets, sources, nullptr, rows},
                          Reduction::sum,
                          {},
                          {},
                          out,
                          plan.rows(span.block) + span.first,
                          weight,
                          taps,
                          shift});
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
