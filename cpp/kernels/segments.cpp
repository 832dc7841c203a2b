// A task reduces a run of short segments. A long one is cut into pieces of a fixed size, whose
// results are combined in order, so that global pooling uses every thread and gives the same bits.
#include <cmath>
#include <mutex>
#include <utility>

#include "kernels/memory.h"
#include "kernels/reductions.h"

namespace lattice {
namespace {

constexpr int kPieceEntries = 1024;
constexpr int64_t kTaskBytes = 256 << 10;

// Segments without their skipped entries, in memory that the thread keeps.
class Compacted {
 public:
  Compacted(const Segments& given, int64_t segments, int64_t entries) : given_(given) {
    thread_local Buffer<int32_t> integers;
    thread_local Buffer<float> floats;
    offsets_ = integers.reserve(segments + 1 + entries + kReduceLookahead);
    sources_ = offsets_ + segments + 1;
    weights_ = given.weights ? floats.reserve(entries) : nullptr;
    offsets_[0] = 0;
  }

  // Add a segment of the given entries `first` to `last`.
  void add(int first, int last) {
    const int32_t* given = given_.sources;
    int size = offsets_[count_];
    for (int entry = first; entry < last; ++entry) {
      sources_[size] = given[entry];
      if (weights_) weights_[size] = given_.weights[entry];
      size += given[entry] >= 0;
    }
    offsets_[++count_] = size;
  }

  Segments close() {
    std::fill_n(sources_ + offsets_[count_], kReduceLookahead, 0);
    return {offsets_, sources_, weights_, count_};
  }

 private:
  const Segments& given_;
  int32_t *offsets_, *sources_;
  float* weights_;
  int64_t count_ = 0;
};

struct Piece {
  int64_t segment;
  int first;
  int last;
  int entries = 0;
  double weight = 0;
};

int32_t row_of(const SegmentReduction& job, int64_t segment) {
  return job.rows ? job.rows[segment] : static_cast<int32_t>(segment);
}

void reduce_piece(const MicroKernels& simd, SegmentReduction job, Piece& piece, float* result) {
  Compacted compacted(job.segments, 1, piece.last - piece.first);
  compacted.add(piece.first, piece.last);
  const Segments segments = compacted.close();
  piece.entries = segments.offsets[1];
  for (int i = 0; i < piece.entries; ++i)
    piece.weight += segments.weights ? segments.weights[i] : 1;
  simd.reduce({job.values, segments, job.mode == Reduction::mean ? Reduction::sum : job.mode,
               job.wanted.row_range(row_of(job, piece.segment), 1), job.payload,
               dense_matrix(result, 1, job.values.columns)});
}

// Combine one segment's pieces, whose results are consecutive rows.
void combine_pieces(const MicroKernels& simd, const SegmentReduction& job, const Piece* pieces,
                    int64_t count, const float* results) {
  const int columns = job.values.columns;
  std::vector<double> totals(columns);
  double weight = 0;
  bool is_first = true;
  for (int64_t at = 0; at < count; ++at, results += columns) {
    if (!pieces[at].entries) continue;
    weight += pieces[at].weight;
    for (int column = 0; column < columns; ++column) {
      const double value = results[column];
      if (job.mode != Reduction::max) totals[column] += value;
      else if (is_first || value > totals[column] || std::isnan(value)) totals[column] = value;
    }
    is_first = false;
  }
  std::vector<float> row(round_up(columns, kWidthStep));
  for (int column = 0; column < columns; ++column) {
    if (job.mode == Reduction::mean) totals[column] = weight == 0 ? 0 : totals[column] / weight;
    row[column] = static_cast<float>(totals[column]);
  }
  const int32_t segment = row_of(job, pieces->segment);
  simd.finish({row.data(), static_cast<int>(row.size()), 0, &segment}, 1, {job.out, {}});
}

void reduce_long(const Machine& machine, const SegmentReduction& job,
                 const std::vector<int64_t>& segments) {
  std::vector<Piece> pieces;
  std::vector<int64_t> starts{0};
  for (int64_t segment : segments) {
    const int64_t end = job.segments.offsets[segment + 1];
    for (int64_t first = job.segments.offsets[segment]; first < end; first += kPieceEntries) {
      pieces.push_back({segment, static_cast<int>(first),
                        static_cast<int>(std::min(end, first + kPieceEntries))});
    }
    starts.push_back(pieces.size());
  }
  const int64_t columns = job.values.columns;
  const Buffer<float> results(pieces.size() * columns);
  machine.for_each(pieces.size(), [&](int64_t at) {
    reduce_piece(*machine.simd, job, pieces[at], &results[at * columns]);
  });
  machine.for_each(segments.size(), [&](int64_t at) {
    combine_pieces(*machine.simd, job, &pieces[starts[at]], starts[at + 1] - starts[at],
                   &results[starts[at] * columns]);
  });
}

}  // namespace

OrderedSegments::OrderedSegments(const Machine& machine, const Segments& given,
                                 std::shared_ptr<Buffer<int32_t>> visited)
    : order(std::move(visited)), count_(given.count), offsets_(count_ + 1) {
  constexpr int64_t kGrain = 4096;
  const Buffer<int32_t> places(count_);
  machine.for_ranges(count_, kGrain, [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; ++at) {
      places[at] =
          std::count_if(given.sources + given.offsets[at], given.sources + given.offsets[at + 1],
                        [](int32_t source) { return source >= 0; });
    }
  });
  offsets_[0] = 0;
  for (int64_t at = 0; at < count_; ++at) {
    offsets_[at + 1] = offsets_[at] + std::exchange(places[(*order)[at]], offsets_[at]);
  }
  sources_.reserve(offsets_[count_]);
  if (given.weights) weights_.reserve(offsets_[count_]);
  machine.for_ranges(count_, kGrain, [&](int64_t first, int64_t last) {
    for (int64_t at = first; at < last; ++at) {
      for (int entry = given.offsets[at], to = places[at]; entry < given.offsets[at + 1]; ++entry) {
        if (given.sources[entry] < 0) continue;
        if (given.weights) weights_[to] = given.weights[entry];
        sources_[to++] = given.sources[entry];
      }
    }
  });
}

void segment_reduce(const Machine& machine, const SegmentReduction& job) {
  const int32_t* offsets = job.segments.offsets;
  const int64_t count = job.segments.count;
  const int64_t row_bytes = std::max<int64_t>(job.values.row_bytes(), kCacheLine);
  const int64_t grain = ceil_div(kTaskBytes, row_bytes * (1 + ceil_div(offsets[count], count)));
  std::vector<int64_t> long_segments;
  std::mutex mutex;
  machine.for_ranges(count, grain, [&](int64_t first, int64_t last) {
    const int64_t entries = offsets[last] - offsets[first];
    Compacted compacted(job.segments, last - first,
                        std::min(entries, (last - first) * kPieceEntries));
    for (int64_t segment = first; segment < last; ++segment) {
      const bool is_long = offsets[segment + 1] - offsets[segment] > kPieceEntries;
      compacted.add(offsets[segment], offsets[segment + !is_long]);
      if (is_long) {
        std::lock_guard lock(mutex);
        long_segments.push_back(segment);
      }
    }
    SegmentReduction part = job;
    part.segments = compacted.close();
    if (job.rows) {
      part.rows += first;
    } else {
      part.wanted = job.wanted.row_range(first, last - first);
      part.out = job.out.row_range(first, last - first);
    }
    machine.simd->reduce(part);
  });
  if (!long_segments.empty()) reduce_long(machine, job, long_segments);
}

}  // namespace lattice
