// A task takes a span of output rows and, for one panel of output channels after another, adds up
// the taps in sums that stay in the L2 cache. No two tasks write the same element.
#include "kernels/products.h"

namespace lattice {
namespace {

constexpr int64_t kCachedBytes = 1 << 20;

// Columns that one tile covers: `size` from `first`.
struct Panel {
  int first;
  int size;

  int width() const { return round_up(size, kWidthStep); }
};

// The fewest panels of at most `limit` columns, nearly equal: 96 columns are two of 48.
std::vector<Panel> panels_of(int columns, int limit) {
  std::vector<Panel> panels;
  for (int first = 0; first < columns; first += panels.back().size) {
    const int rest = columns - first;
    const int size = round_up(ceil_div(rest, ceil_div(rest, limit)), kWidthStep);
    panels.push_back({first, std::min(size, rest)});
  }
  return panels;
}

// Columns of one part, and where they lie among the weight's input channels.
struct Slice {
  Matrix feats;
  int first_in;
};

bool is_narrow(const Matrix& feats, const Panel& panel) {
  return feats.dtype == Dtype::float32 && feats.stride == feats.row_bytes() &&
         (feats.columns == 16 || feats.columns == 32) && panel.width() <= 32;
}

// The calling thread's sums, all zero: finishing a row clears it for the next user.
float* cleared_sums() {
  thread_local const Buffer<float> sums = [] {
    Buffer<float> zeros(kBlockRows * kTileWidth);
    std::fill_n(zeros.data(), zeros.capacity(), 0.0f);
    return zeros;
  }();
  return sums.data();
}

class Convolution {
 public:
  Convolution(const Machine& machine, std::span<const Matrix> parts, const Weight& weight,
              const KernelMap& map, const Destination& to)
      : machine_(machine),
        weight_(weight),
        map_(map),
        plan_(map.plan),
        to_(to),
        panels_(panels_of(weight.out_channels, kTileWidth)) {
    int first_in = 0;
    for (const Matrix& part : parts) {
      for (const Panel& panel : panels_of(part.columns, kTileDepth)) {
        slices_.push_back({part.column_range(panel.first, panel.size), first_in + panel.first});
      }
      first_in += part.columns;
    }
  }

  void run() {
    const std::vector<Span> spans = plan_.spans(span_rows());
    // Packing the whole weight pays only if several spans will read it. Codes stay packed.
    const bool pack = !weight_.bits && spans.size() > 2;
    const int64_t floats = round_up(weight_.out_channels, kWidthStep) * column_floats();
    const Scratch workspace(thread_workspace(), pack ? floats * sizeof(float) : 0);
    if (pack) pack_weight(reinterpret_cast<float*>(workspace.data()));

    // The last spans are shared out by panel, so that the threads end together.
    const int64_t count = spans.size(), panels = panels_.size();
    const int64_t whole =
        std::max<int64_t>(0, count - (machine_.threads > 1) * 2 * machine_.threads);
    machine_.for_each(whole + (count - whole) * panels, [&](int64_t task) {
      if (task < whole) {
        for (const Panel& panel : panels_) convolve(spans[task], panel);
      } else {
        convolve(spans[whole + (task - whole) / panels], panels_[(task - whole) % panels]);
      }
    });
  }

 private:
  int64_t column_floats() const { return int64_t{plan_.volume} * weight_.in_channels; }

  // As many rows as keep their inputs and sums in the cache: the weight streams by once a span.
  int span_rows() const {
    const int64_t bytes = int64_t{weight_.in_channels} * size_of(to_.out.dtype) * 3 / 2 +
                          panels_[0].width() * sizeof(float);
    int rows = std::clamp<int64_t>(kCachedBytes / bytes, 256, kBlockRows);
    const int64_t tasks = machine_.threads > 1 ? 2 * machine_.threads : 1;
    while (rows > 128 && ceil_div(plan_.n_out, rows) * std::ssize(panels_) < tasks) rows /= 2;
    return rows;
  }

  // The taps in their order, but for the plan's own tap, which is last.
  int tap_at(int turn) const {
    if (plan_.own_tap < 0 || turn < plan_.own_tap) return turn;
    return turn + 1 < plan_.volume ? turn + 1 : plan_.own_tap;
  }

  void load_tile(const Panel& panel, int turn, const Slice& slice, float* tile) const {
    const TileRange range{map_.weight_tap(tap_at(turn)),
                          slice.first_in,
                          slice.feats.columns,
                          panel.first,
                          panel.size,
                          panel.width()};
    machine_.simd->load_tile(weight_, range, to_.out.dtype, tile);
  }

  // Packed tiles lie in the order of their use.
  float* packed_tile(const Panel& panel, int turn, const Slice& slice) const {
    return packed_ + panel.first * column_floats() +
           (int64_t{turn} * weight_.in_channels + slice.first_in) * panel.width();
  }

  void pack_weight(float* packed) {
    packed_ = packed;
    const int64_t grain = ceil_div(1 << 16, int64_t{weight_.in_channels} * panels_[0].width());
    machine_.for_ranges(panels_.size() * plan_.volume, grain, [&](int64_t first, int64_t last) {
      for (int64_t at = first; at < last; ++at) {
        const Panel& panel = panels_[at / plan_.volume];
        const int turn = at % plan_.volume;
        for (const Slice& slice : slices_)
          load_tile(panel, turn, slice, packed_tile(panel, turn, slice));
      }
    });
  }

  void convolve(const Span& span, const Panel& panel) const {
    const Sums sums{cleared_sums(), panel.width(), span.first, plan_.rows(span.block)};
    const Destination to{to_.out.column_range(panel.first, panel.size),
                         to_.epilogue.column_range(panel.first, panel.size)};
    const int rows = span.last - span.first;
    alignas(kCacheLine) float loaded[kTileDepth * kTileWidth];
    Links next = plan_.links(span, tap_at(0));
    for (int turn = 0; turn < plan_.volume; ++turn) {
      const Links links = next;
      next = turn + 1 < plan_.volume ? plan_.links(span, tap_at(turn + 1)) : Links{};
      if (!links.count) continue;
      const bool finishes = tap_at(turn) == plan_.own_tap && links.count == rows;
      for (const Slice& slice : slices_) {
        const bool is_last = &slice == &slices_.back();
        TapProduct product{slice.feats,
                           links,
                           loaded,
                           sums,
                           (is_last ? slices_[0] : (&slice)[1]).feats,
                           is_last ? next : links,
                           nullptr,
                           finishes && is_last ? &to : nullptr};
        if (packed_) {
          product.tile = packed_tile(panel, turn, slice);
          product.next_tile = product.tile + slice.feats.columns * panel.width();
        } else {
          load_tile(panel, turn, slice, loaded);
        }
        if (is_narrow(slice.feats, panel)) machine_.simd->multiply_narrow(product);
        else machine_.simd->multiply(product);
      }
      if (finishes) return;
    }
    machine_.simd->finish(sums, rows, to);
  }

  const Machine machine_;
  const Weight& weight_;
  const KernelMap& map_;
  const Plan& plan_;
  const Destination& to_;
  const std::vector<Panel> panels_;
  std::vector<Slice> slices_;
  float* packed_ = nullptr;
};

}  // namespace

void gather_gemm(const Machine& machine, std::span<const Matrix> parts, const Weight& weight,
                 const KernelMap& map, const Destination& to) {
  const double work = static_cast<double>(map.plan.link_count() + map.plan.n_out) *
                      round_up(weight.in_channels, kWidthStep) *
                      round_up(weight.out_channels, kWidthStep);
  Convolution(machine.for_work(work), parts, weight, map, to).run();
}

}  // namespace lattice
