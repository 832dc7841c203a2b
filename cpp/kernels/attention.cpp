// Dealing attention out to threads. How it is cut depends on the shapes alone.
#include "kernels/attention.h"

#include <cstring>

#include "kernels/memory.h"

namespace lattice {
namespace {

// The queries that share one pass over the keys, and stay in the second-level cache meanwhile.
constexpr int64_t kQueryRun = 512;
// The gradient cuts large groups until it has about this many tasks. Each piece of a group needs
// its own sums for all the group's keys.
constexpr int64_t kBusyTasks = 32, kMostPieces = 16;
constexpr double kLeastTaskWork = 1e6;

// Some of a group's queries, with all of its keys.
struct Piece {
  RowSet queries;
  RowSet keys;
  int64_t sums = -1;  // If the group has other pieces, where this one's sums are kept, in rows.
};

RowSet rows_of(const Segments& groups, int64_t group) {
  return {groups.offsets[group + 1] - groups.offsets[group], groups.offsets[group], groups.sources};
}

double count_scores(const Attention& job) {
  double total = 0;
  for (int64_t group = 0; group < job.query_groups.count; ++group)
    total += double(rows_of(job.query_groups, group).count) * rows_of(job.key_groups, group).count;
  return total;
}

// Each group that has queries and keys, in pieces of length(its queries, its keys) queries.
template <typename Length>
std::vector<Piece> cut(const Attention& job, const Length& length) {
  std::vector<Piece> pieces;
  for (int64_t group = 0; group < job.query_groups.count; ++group) {
    const RowSet queries = rows_of(job.query_groups, group), keys = rows_of(job.key_groups, group);
    if (!queries.count || !keys.count) continue;
    const int64_t step = length(queries.count, keys.count);
    for (int64_t first = 0; first < queries.count; first += step)
      pieces.push_back({queries.range(first, std::min(first + step, queries.count)), keys});
  }
  return pieces;
}

Matrix head_of(const Matrix& matrix, int heads, int head) {
  const int width = matrix.columns / heads;
  return matrix.column_range(head * width, width);
}

int64_t padded_width(const Matrix& matrix, int heads) {
  return round_up(matrix.columns / heads, kWidthStep);
}

// Call body(piece number, task) for each head of each piece.
template <typename Body>
void for_heads(const Machine& machine, const Attention& job, const std::vector<Piece>& pieces,
               const Body& body) {
  const int heads = job.scoring.heads;
  const int64_t count = std::ssize(pieces) * heads;
  if (!count) return;
  const double work = count_scores(job) * (job.keys.columns + job.values.columns);
  const int64_t width = padded_width(job.keys, heads) + padded_width(job.values, heads);
  const int64_t grain = 1 + int64_t(kLeastTaskWork * count / (work + 1e4 * count));
  machine.for_work(work + 1e4 * count).for_ranges(count, grain, [&](int64_t first, int64_t last) {
    static thread_local Buffer<float> kept;
    const Scratch<float> workspace(kept, attention_workspace(kQueryRun, width));
    for (int64_t index = first; index < last; ++index) {
      const Piece& piece = pieces[index / heads];
      const int head = index % heads;
      body(index / heads, HeadTask{head_of(job.queries, heads, head),
                                   head_of(job.keys, heads, head), head_of(job.values, heads, head),
                                   piece.queries, piece.keys, head, workspace.data()});
    }
  });
}

bool covers_all_queries(const Attention& job, const std::vector<Piece>& pieces) {
  int64_t covered = 0;
  for (const Piece& piece : pieces) covered += piece.queries.count;
  return covered == job.queries.rows;
}

void clear(const Matrix& dense) { std::memset(dense.data, 0, dense.rows * dense.stride); }

// One head's float32 sums for the keys of a group, and then those for its values.
struct KeySums {
  int64_t count, key_pitch, value_pitch;

  KeySums(const Attention& job, int64_t n_keys)
      : count(n_keys),
        key_pitch(padded_width(job.keys, job.scoring.heads)),
        value_pitch(padded_width(job.values, job.scoring.heads)) {}

  int64_t size() const { return count * (key_pitch + value_pitch); }
  float* of_values(float* sums) const { return sums + count * key_pitch; }
};

}  // namespace

void attend(const Machine& machine, const Attention& job, const Matrix& out, float* log_totals) {
  const int heads = job.scoring.heads;
  const auto pieces = cut(job, [](int64_t, int64_t) { return kQueryRun; });
  if (!covers_all_queries(job, pieces))
    clear(out), clear(dense_matrix(log_totals, out.rows, heads));
  for_heads(machine, job, pieces, [&](int64_t, const HeadTask& task) {
    machine.simd->attend(job.scoring, task, head_of(out, heads, task.head), log_totals + task.head);
  });
}

void attend_gradient(const Machine& machine, const Attention& job, const Matrix& out,
                     const float* log_totals, const Matrix& cotangent,
                     const AttentionGradients& gradients) {
  const int heads = job.scoring.heads;
  const double share = kBusyTasks / (heads * count_scores(job));
  auto pieces = cut(job, [&](int64_t n_queries, int64_t n_keys) {
    const int64_t count = std::clamp<int64_t>(share * n_queries * n_keys, 1, kMostPieces);
    return round_up(ceil_div(n_queries, count), kQueryRun);
  });
  if (!covers_all_queries(job, pieces)) clear(gradients.queries);
  for (int64_t group = 0; group < job.key_groups.count; ++group) {
    if (rows_of(job.query_groups, group).count) continue;
    const RowSet unused = rows_of(job.key_groups, group);
    clear(gradients.keys.row_range(unused.first, unused.count));
    clear(gradients.values.row_range(unused.first, unused.count));
  }

  const auto continues = [&](int64_t at) {
    return at > 0 && at < std::ssize(pieces) && pieces[at].keys.first == pieces[at - 1].keys.first;
  };
  int64_t kept_rows = 0;
  for (int64_t at = 0; at < std::ssize(pieces); ++at) {
    if (!continues(at) && !continues(at + 1)) continue;
    pieces[at].sums = kept_rows;
    kept_rows += pieces[at].keys.count;
  }
  const Buffer<float> kept(KeySums(job, kept_rows).size() * heads);
  const auto kept_sums = [&](int64_t at, int head) {
    return &kept[KeySums(job, pieces[at].sums * heads + pieces[at].keys.count * head).size()];
  };
  const auto write = [&](const HeadTask& task, float* sums) {
    const RowSet entries{task.key_rows.count, task.key_rows.first};
    machine.simd->write_head(sums, entries, head_of(gradients.keys, heads, task.head));
    machine.simd->write_head(KeySums(job, entries.count).of_values(sums), entries,
                             head_of(gradients.values, heads, task.head));
  };
  const int64_t table_rows = gradients.table ? job.scoring.axes * (2 * job.scoring.reach + 1) : 0;
  std::vector<double> of_tables(pieces.size() * heads * table_rows);

  for_heads(machine, job, pieces, [&](int64_t at, const HeadTask& whole) {
    const int head = whole.head;
    const KeySums layout(job, whole.key_rows.count);
    const bool is_alone = pieces[at].sums < 0;
    static thread_local Buffer<float> own;
    const Scratch<float> scratch(own, is_alone ? layout.size() : 0);
    float* const sums = is_alone ? scratch.data() : kept_sums(at, head);
    std::fill_n(sums, layout.size(), 0.0f);
    const HeadGradient gradient{head_of(out, heads, head),
                                log_totals + head,
                                head_of(cotangent, heads, head),
                                head_of(gradients.queries, heads, head),
                                sums,
                                layout.of_values(sums),
                                of_tables.data() + (at * heads + head) * table_rows};
    HeadTask task = whole;
    for (int64_t first = 0, end = whole.query_rows.count; first < end; first += kQueryRun) {
      task.query_rows = whole.query_rows.range(first, std::min(first + kQueryRun, end));
      machine.simd->attend_gradient(job.scoring, task, gradient);
    }
    if (is_alone) write(whole, sums);
  });

  if (kept_rows) {
    for_heads(machine, job, pieces, [&](int64_t at, const HeadTask& task) {
      if (pieces[at].sums < 0 || continues(at)) return;
      float* const sums = kept_sums(at, task.head);
      const int64_t size = KeySums(job, task.key_rows.count).size();
      for (int64_t other = at + 1; continues(other); ++other)
        std::transform(sums, sums + size, kept_sums(other, task.head), sums, std::plus());
      write(task, sums);
    });
  }
  for (int64_t place = 0; place < table_rows * heads; ++place) {
    double total = 0;
    for (size_t at = 0; at < pieces.size(); ++at)
      total += of_tables[(at * heads + place % heads) * table_rows + place / heads];
    gradients.table[place] = total;
  }
}

}  // namespace lattice
