// The gradient of a weight with few channels, where gathering both rows of every link would cost as
// much as multiplying them. A task owns some taps over one slab of blocks, and reads a block's rows
// where they lie, or else from one compact copy. The slabs depend on the shapes alone, and their
// sums are added in order.
#include <algorithm>
#include <functional>

#include "kernels/products.h"

namespace lattice {
namespace {

// The rows of a batch of links stay in the L1 cache while each register tile passes over them.
constexpr int kBatchBytes = 16 << 10;
constexpr int kMostBatchLinks = kBatchBytes / (2 * kWidthStep * sizeof(float));
constexpr int64_t kMostSlabs = 16;
constexpr int64_t kPartialBytes = 4 << 20;
// A block whose rows lie further apart than this would miss the TLB at nearly every link.
constexpr int64_t kNearRows = 8 * kBlockRows;

bool are_near(const int32_t* rows, int64_t count) {
  const auto [lowest, highest] = std::minmax_element(rows, rows + count);
  return !count || *highest - *lowest < kNearRows;
}

// One operand. The `right` one is read in whole, aligned vectors.
struct Side {
  Matrix matrix;
  bool is_right;

  int width() const { return round_up(matrix.columns, kWidthStep); }

  bool is_readable() const {
    const bool is_aligned =
        (reinterpret_cast<uintptr_t>(matrix.data) | matrix.stride) % kCacheLine == 0;
    return matrix.dtype == Dtype::float32 &&
           (!is_right || (is_aligned && matrix.columns == width()));
  }
};

class NarrowGradient {
 public:
  NarrowGradient(const Machine& machine, const Matrix& feats, const Matrix& cotangent,
                 const KernelMap& map)
      : machine_(machine),
        map_(map),
        plan_(map.plan),
        feats_{feats, runs_along_inputs(feats.columns, cotangent.columns)},
        cotangent_{cotangent, !feats_.is_right},
        height_((feats_.is_right ? cotangent : feats).columns),
        width_((feats_.is_right ? feats_ : cotangent_).width()) {
    const int64_t middle = plan_.blocks.size() / 2;
    const Buffer<int32_t>& sources = plan_.blocks[middle].sources;
    if (!feats_.is_readable() || !are_near(sources.data(), sources.capacity())) {
      reads_ = plan_.reads(machine, feats.rows).data();
    }
    copies_cotangent_ =
        !cotangent_.is_readable() || !are_near(plan_.rows(middle), plan_.rows_in(middle));
  }

  void run(float* out) const {
    const int64_t volume = plan_.volume, blocks = plan_.blocks.size();
    const int64_t tap_size = height_ * width_, size = volume * tap_size;
    const int64_t slabs =
        std::min(blocks, std::clamp<int64_t>(kPartialBytes / 4 / size, 1, kMostSlabs));
    const auto first_of = [&](int64_t slab) { return blocks * slab / slabs; };
    const int64_t groups = std::min(volume, ceil_div(2 * machine_.threads - 1, slabs));
    const Scratch workspace(thread_workspace(), slabs * size * sizeof(float));
    float* partials = reinterpret_cast<float*>(workspace.data());

    // The slabs with the most links go first, so that the threads end together.
    std::vector<std::pair<int64_t, int64_t>> turns;
    for (int64_t slab = 0; slab < slabs; ++slab) {
      int64_t links = 0;
      for (int64_t block = first_of(slab); block < first_of(slab + 1); ++block)
        links += plan_.blocks[block].link_count();
      turns.emplace_back(-links, slab);
    }
    std::sort(turns.begin(), turns.end());
    machine_.for_each(slabs * groups, [&](int64_t task) {
      const int64_t slab = turns[task / groups].second, group = task % groups;
      const int first_tap = volume * group / groups, last_tap = volume * (group + 1) / groups;
      float* sums = partials + slab * size;
      std::fill(sums + first_tap * tap_size, sums + last_tap * tap_size, 0.0f);
      for (int64_t block = first_of(slab); block < first_of(slab + 1); ++block) {
        add_block(block, first_tap, last_tap, sums);
      }
    });
    machine_.for_work(16.0 * slabs * size).for_each(volume, [&](int64_t tap) {
      float* sums = partials + tap * tap_size;
      for (int64_t slab = 1; slab < slabs; ++slab) {
        std::transform(sums, sums + tap_size, sums + slab * size, sums, std::plus{});
      }
      write_tap(tap, sums, out);
    });
  }

 private:
  Matrix copy(const Side& side, const int32_t* rows, int64_t count, float* memory) const {
    const Matrix copied = dense_matrix(memory, count, side.width());
    machine_.simd->gather_listed(side.matrix, rows, copied);
    return copied;
  }

  void add_block(int64_t block, int first_tap, int last_tap, float* sums) const {
    const Plan::Block& own = plan_.blocks[block];
    const int32_t* out_rows = plan_.rows(block);
    const int64_t inputs = reads_ ? reads_[block].rows.size() : 0;
    const int64_t outputs = copies_cotangent_ ? plan_.rows_in(block) : 0;
    thread_local Buffer<float> kept;
    const Scratch memory(kept, inputs * feats_.width() + outputs * cotangent_.width());
    Matrix feats = feats_.matrix, cotangent = cotangent_.matrix;
    if (inputs) feats = copy(feats_, reads_[block].rows.data(), inputs, memory.data());
    if (outputs) cotangent = copy(cotangent_, out_rows, outputs, &memory[inputs * feats_.width()]);

    const int32_t* sources = reads_ ? reads_[block].places.data() : own.sources.data();
    const uint16_t* slots = own.slots.data();
    const auto input_side = feats_.is_right ? &RowPair::right : &RowPair::left;
    const auto output_side = feats_.is_right ? &RowPair::left : &RowPair::right;
    const int batch = kBatchBytes / ((feats_.width() + cotangent_.width()) * sizeof(float));
    RowPair pairs[kMostBatchLinks + kPairsAhead];
    for (int tap = first_tap; tap < last_tap; ++tap) {
      const int64_t end = own.taps[tap].first + own.taps[tap].count;
      for (int64_t first = own.taps[tap].first; first < end; first += batch) {
        const int count = std::min<int64_t>(batch, end - first);
        // The links that follow, which mostly belong to the next batch, are only fetched.
        const int listed = std::min<int64_t>(count + kPairsAhead, own.slots.capacity() - first);
        for (int at = 0; at < listed; ++at) {
          const int slot = slots[first + at];
          pairs[at].*input_side = feats.row(sources[first + at]);
          pairs[at].*output_side = cotangent.row(outputs ? slot : out_rows[slot]);
        }
        std::fill(pairs + listed, pairs + count + kPairsAhead, pairs[0]);
        machine_.simd->multiply_narrow_outer(
            {pairs, count, sums + int64_t{tap} * height_ * width_, height_, width_});
      }
    }
  }

  void write_tap(int tap, const float* sums, float* out) const {
    const int64_t in_channels = feats_.matrix.columns;
    const int in_step = feats_.is_right ? 1 : width_, out_step = feats_.is_right ? width_ : 1;
    for (int64_t channel = 0; channel < cotangent_.matrix.columns; ++channel) {
      float* to = out + (channel * plan_.volume + map_.weight_tap(tap)) * in_channels;
      for (int in = 0; in < in_channels; ++in) to[in] = sums[channel * out_step + in * in_step];
    }
  }

  const Machine machine_;
  const KernelMap& map_;
  const Plan& plan_;
  const Side feats_, cotangent_;
  const int height_, width_;
  const Plan::Reads* reads_ = nullptr;  // Null if the features are read where they lie.
  bool copies_cotangent_;
};

}  // namespace

void narrow_weight_gradient(const Machine& machine, const Matrix& feats, const Matrix& cotangent,
                            const KernelMap& map, float* out) {
  NarrowGradient(machine, feats, cotangent, map).run(out);
}

}  // namespace lattice
