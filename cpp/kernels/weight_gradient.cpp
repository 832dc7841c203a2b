// A task owns some taps of the gradient, over one slab of the output rows. It gathers the two rows
// of each link into small dense matrices and multiplies those. The slabs depend on the shapes
// alone, and their sums are added in order.
#include "kernels/products.h"

namespace lattice {
namespace {

constexpr int kNarrowChannels = 64;  // Of both sides together.
constexpr int kBatchLinks = 128;
constexpr int64_t kSumBytes = 1 << 20;
constexpr int64_t kSpanBytes = 512 << 10;
constexpr int64_t kPartialBytes = 8 << 20;
constexpr int kMostSlabs = 16;
constexpr int kTasksPerThread = 8;

// Multiplies batches of links, each while the rows of the next are on their way from memory.
class OuterSum {
 public:
  // Side 0 is read a value at a time and side 1 a vector at a time, so it is padded.
  OuterSum(const MicroKernels& simd, const Matrix& left, const Matrix& right, int feats_side)
      : simd_(simd), sides_{left, right}, feats_side_(feats_side) {
    thread_local Buffer<float> kept;
    // An odd number of cache lines from row to row spreads a wide matrix's column over the L1
    // cache.
    const auto stride_of = [](const Matrix& side) {
      const int lines = ceil_div(side.columns, kWidthStep);
      return (lines > 2 ? lines | 1 : lines) * kWidthStep;
    };
    float* memory = kept.reserve(kBatchLinks * (stride_of(left) + stride_of(right)));
    for (int side = 0; side < 2; ++side) {
      gathered_[side] = dense_matrix(memory, 0, stride_of(sides_[side]));
      memory += kBatchLinks * gathered_[side].columns;
    }
    gathered_[0].columns = left.columns;
    gathered_[1].columns = round_up(right.columns, kWidthStep);
  }

  void add(const Links& links, const int32_t* rows, float* sums) {
    const int batches = ceil_div(links.count, batch_links_);
    for (int batch = 0; batch < batches; ++batch) {
      const int first = int64_t{links.count} * batch / batches;
      const int count = int64_t{links.count} * (batch + 1) / batches - first;
      const Matrix feats = sides_[feats_side_], cotangent = sides_[1 - feats_side_];
      for (int i = 0; i < count; ++i) {
        addresses_[feats_side_][i] = feats.row(links.sources[first + i]);
        addresses_[1 - feats_side_][i] = cotangent.row(rows[links.slots[first + i]]);
      }
      flush();
      for (int side = 0; side < 2; ++side) {
        gathered_[side].rows = count;
        simd_.gather(addresses_[side], sides_[side].columns, sides_[side].dtype, gathered_[side]);
      }
      waiting_ = sums;
    }
  }

  void flush() {
    if (!waiting_) return;
    simd_.multiply_outer(
        {gathered_[0],
         gathered_[1],
         waiting_,
         {addresses_[0], addresses_[1]},
         {static_cast<int>(sides_[0].row_bytes()), static_cast<int>(sides_[1].row_bytes())}});
    waiting_ = nullptr;
  }

 private:
  const MicroKernels& simd_;
  const Matrix sides_[2];
  const int feats_side_;
  // Narrow batches are kept small enough for both sides to stay in the L1 cache.
  const int batch_links_ =
      sides_[0].columns + sides_[1].columns <= 96 ? kBatchLinks / 2 : kBatchLinks;
  Matrix gathered_[2];
  const char* addresses_[2][kBatchLinks] = {};
  float* waiting_ = nullptr;
};

}  // namespace

void add_partial_sums(const Machine& machine, const float* partials, int64_t count, int64_t size,
                      float* out) {
  machine.for_work(16.0 * count * size).for_ranges(size, 4096, [&](int64_t first, int64_t last) {
    std::copy(partials + first, partials + last, out + first);
    for (int64_t part = 1; part < count; ++part) {
      const float* from = partials + part * size;
      for (int64_t at = first; at < last; ++at) out[at] += from[at];
    }
  });
}

void weight_gradient(const Machine& all, const Matrix& feats, const Matrix& cotangent,
                     const KernelMap& map, float* out) {
  const Plan& plan = map.plan;
  const int64_t volume = plan.volume, in_channels = feats.columns;
  const int64_t size = cotangent.columns * volume * in_channels;
  const auto padded = [](int64_t columns) { return round_up(columns, kWidthStep); };
  const double work =
      static_cast<double>(plan.link_count()) * padded(in_channels) * padded(cotangent.columns);
  const Machine machine = all.for_work(work);
  if (padded(in_channels) + padded(cotangent.columns) <= kNarrowChannels) {
    return narrow_weight_gradient(machine, feats, cotangent, map, out);
  }

  // A task takes as many output channels, and then taps, as keep its sums in the cache.
  const int64_t fitting = std::max<int64_t>(kTileWidth, kSumBytes / 8 / padded(in_channels));
  const int bands = ceil_div(cotangent.columns, fitting);
  const int band_size = padded(ceil_div(cotangent.columns, bands));
  const int64_t tap_bytes = 4 * band_size * padded(in_channels);
  // Taps in one task share the rows that they read, which matters less the wider those are.
  int groups = tap_bytes > kSumBytes / 8 ? volume : ceil_div(volume, kSumBytes / tap_bytes);

  const int64_t row_bytes = 2 * feats.row_bytes() + cotangent.row_bytes();
  const std::vector<Span> spans = plan.spans(
      groups == volume ? kBlockRows : std::clamp<int64_t>(kSpanBytes / row_bytes, 256, kBlockRows));
  const int64_t slabs = std::max<int64_t>(
      1, std::min<int64_t>({std::ssize(spans), kMostSlabs, kPartialBytes / 4 / size}));
  if (machine.threads > 1) {
    groups = std::clamp<int64_t>(ceil_div(kTasksPerThread * machine.threads, slabs * bands), groups,
                                 volume);
  }
  const Scratch workspace(thread_workspace(), slabs > 1 ? slabs * size * sizeof(float) : 0);
  float* partials = slabs > 1 ? reinterpret_cast<float*>(workspace.data()) : out;

  machine.for_each(slabs * groups * bands, [&](int64_t task) {
    // The middle taps have the most links, so they start first.
    const int turn = task / (slabs * bands), band = task / slabs % bands, slab = task % slabs;
    const int group = (groups / 2 + turn) % groups;
    const int first_tap = volume * group / groups, taps = volume * (group + 1) / groups - first_tap;
    const int first_out = band * band_size;
    if (first_out >= cotangent.columns) return;
    const Matrix outputs =
        cotangent.column_range(first_out, std::min(band_size, cotangent.columns - first_out));

    const bool swapped = !runs_along_inputs(in_channels, outputs.columns);
    const Matrix &left = swapped ? feats : outputs, &right = swapped ? outputs : feats;
    const int64_t width = padded(right.columns), tap_floats = left.columns * width;
    thread_local Buffer<float> kept;
    const Scratch sums(kept, taps * tap_floats);
    std::fill_n(sums.data(), taps * tap_floats, 0.0f);

    OuterSum outer(*machine.simd, left, right, swapped ? 0 : 1);
    for (size_t at = spans.size() * slab / slabs; at < spans.size() * (slab + 1) / slabs; ++at) {
      for (int tap = 0; tap < taps; ++tap) {
        outer.add(plan.links(spans[at], first_tap + tap), plan.rows(spans[at].block),
                  sums.data() + tap * tap_floats);
      }
    }
    outer.flush();

    for (int channel = 0; channel < outputs.columns; ++channel) {
      for (int tap = 0; tap < taps; ++tap) {
        const float* from = sums.data() + tap * tap_floats;
        float* to =
            partials + slab * size +
            ((first_out + channel) * volume + map.weight_tap(first_tap + tap)) * in_channels;
        if (!swapped) std::copy_n(from + channel * width, in_channels, to);
        else
          for (int in = 0; in < in_channels; ++in) to[in] = from[in * width + channel];
      }
    }
  });
  if (slabs > 1) add_partial_sums(machine, partials, slabs, size, out);
}

}  // namespace lattice
