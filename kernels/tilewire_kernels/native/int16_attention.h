// Attention within vision tiles by int16 products, with the softmax between them in float32.
//
// It is computed transposed. A head's keys and values are rounded once, as strips, and pass a panel
// of queries in the L1 cache. With a query to each lane, the softmax joins no lanes.
#pragma once

#include "int16.h"
#include "pages.h"
#include "transpose.h"

namespace int16::tiles {

constexpr Index ROWS = ATTENTION_SHAPE.rows, VECTORS = ATTENTION_SHAPE.vectors;
constexpr Index COLUMNS = VECTORS * LANES, GROUP_WORDS = GROUP_ROWS * COLUMNS;
using Strip = StripOf<ROWS>;

static_assert(MAX_HEAD_DIM <= GROUP);
constexpr Index KEYS = 192;  // at a time
// Of a power of two: far below what counts, but its square is not denormal, which is slow.
constexpr float LEAST_EXPONENT = -50;

struct Tiles {
  const float* qkv;  // [tiles * positions, 3, heads, head_dim]
  float* out;        // [tiles * positions, heads, head_dim]
  Index tiles, positions, heads, head_dim;
};

// LANES queries' softmax over the keys so far.
class Softmax {
 public:
  // Turns more scores into a group of weights, and shrinks what is `mixed` if the peak has risen.
  void add(float* scores, Index keys, Word* group, float* mixed, Index mixed_rows) {
    Floats tops[4] = {load(scores), load(scores), load(scores), load(scores)};
    for (Index key = 0; key + 4 <= keys; key += 4)
      for (Index i = 0; i < 4; ++i) tops[i] = larger(tops[i], load(scores + (key + i) * COLUMNS));
    for (Index key = keys / 4 * 4; key < keys; ++key)
      tops[0] = larger(tops[0], load(scores + key * COLUMNS));
    const Floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));

    Floats sum{}, squares{};
#pragma GCC unroll 4
    for (Index key = 0; key < keys; ++key) {
      const Floats weight = rough_power_of_two(load(scores + key * COLUMNS) - top, LEAST_EXPONENT);
      store(scores + key * COLUMNS, weight);
      sum += weight;
      squares += weight * weight;
    }
    const Floats scales = scales_for(squares, splat(1));
    round_columns<COLUMNS>(scores, keys, scales, group);

    const Floats peak = larger(peak_, top), least = splat(LEAST_EXPONENT);
    const Floats before = power_of_two(larger(least, peak_ - peak));
    const Floats now = power_of_two(larger(least, top - peak));
    store_words(group, (Words)(scales * now));
    for (Index d = 0; d < mixed_rows; ++d)
      store(mixed + d * COLUMNS, load(mixed + d * COLUMNS) * before);
    total_ = total_ * before + sum * now;
    peak_ = peak;
  }

  Floats total() const { return total_; }

 private:
  Floats peak_ = splat(-INFINITY), total_{};
};

class TileHead {
 public:
  // `index` runs over the heads of all tiles, and each has `bytes(given)` of `storage`.
  TileHead(const Tiles& given, Index index, char* storage)
      : positions_(given.positions), dim_(given.head_dim), width_(given.heads * dim_) {
    const Index first = index / given.heads * positions_, column = index % given.heads * dim_;
    queries_ = Matrix<const float>{given.qkv, 3 * width_}.at(first, column);
    out_ = Matrix<float>{given.out, width_}.at(first, column);
    strips_ = storage + index * bytes(given);
  }

  // Strips of some keys, then of their values transposed, and so on.
  static Index bytes(const Tiles& given) {
    const Index dim = given.head_dim;
    return divide_up(given.positions, KEYS) *
           (divide_up(KEYS, ROWS) * Strip::bytes(dim) + divide_up(dim, ROWS) * Strip::bytes(KEYS));
  }

  void round_keys_and_values() const {
    alignas(64) float transposed[MAX_HEAD_DIM * KEYS];
    char* next = strips_;
    for (Index first = 0; first < positions_; first += KEYS) {
      const Index count = std::min(KEYS, positions_ - first);
      const Matrix<const float> keys = queries_.at(first, width_), values = keys.at(0, width_);
      round_rows(keys, count, dim_, next, [&](Index key) {
        prefetch<L1>(keys.row(key + 8), dim_ * sizeof(float));
        prefetch<L2>(values.row(key), dim_ * sizeof(float));
      });
      transpose(values, count, dim_, {transposed, KEYS});
      round_rows({transposed, KEYS}, dim_, count, next, [](Index) {});
    }
  }

  // For up to COLUMNS queries.
  void attend(Index first) const {
    alignas(64) Word queries[GROUP_WORDS], weights[GROUP_WORDS];
    alignas(64) float scores[GROUP * COLUMNS], mixed[MAX_HEAD_DIM * COLUMNS];
    const Index count = std::min(COLUMNS, positions_ - first);
    round_queries(first, count, scores, queries);

    Softmax softmax[VECTORS];
    const char* next = strips_;
    for (Index key = 0; key < positions_; key += KEYS) {
      const Index keys = std::min(KEYS, positions_ - key);
      multiply_rows(next, keys, queries, dim_, scores, false);
      for (Index v = 0; v < VECTORS; ++v)
        softmax[v].add(scores + v * LANES, keys, weights + v * LANES, mixed + v * LANES,
                       key ? dim_ : 0);
      multiply_rows(next, dim_, weights, keys, mixed, key > 0);
    }
    for (Index v = 0; v < VECTORS; ++v) {
      const Floats inverse = 1.f / softmax[v].total();
      for (float* sum = mixed + v * LANES; sum < mixed + dim_ * COLUMNS; sum += COLUMNS)
        store(sum, load(sum) * inverse);
    }
    transpose({mixed, COLUMNS}, dim_, count, out_.at(first, 0));
  }

 private:
  template <class Fetch>
  static void round_rows(Matrix<const float> x, Index rows, Index depth, char*& strips,
                         Fetch fetch) {
    for (Index first = 0; first < rows; first += ROWS, strips += Strip::bytes(depth))
      for (Index row = first; row < std::min(rows, first + ROWS); ++row) {
        fetch(row);
        reinterpret_cast<Strip*>(strips)->fill(row - first, x.row(row), depth);
      }
  }

  static void multiply_rows(const char*& strips, Index rows, const Word* group, Index depth,
                            float* sums, bool resume) {
    for (Index row = 0; row < rows; row += ROWS, strips += Strip::bytes(depth))
      with_height<ROWS>(rows - row, [&](auto height) {
        multiply<height(), VECTORS>(*reinterpret_cast<const Strip*>(strips), group, depth,
                                    sums + row * COLUMNS, resume, [](Index) {});
      });
  }

  void round_queries(Index first, Index count, float* room, Word* group) const {
    for (Index row = first; row < first + count; ++row) {
      prefetch<L2>(queries_.row(row + COLUMNS), dim_ * sizeof(float));
      prefetch<L2>(out_.row(row), dim_ * sizeof(float));
    }
    if (count < COLUMNS) std::fill_n(room, dim_ * COLUMNS, 0.f);
    transpose(queries_.at(first, 0), count, dim_, {room, COLUMNS});
    for (Index column = 0; column < COLUMNS; column += LANES) {
      Floats squares{}, largest{};
      for (Index d = 0; d < dim_; ++d) {
        const Floats value = load(room + d * COLUMNS + column);
        squares += value * value;
        largest = larger_size(largest, value);
      }
      const Floats scales = scales_for(squares, largest);
      round_columns<COLUMNS>(room + column, dim_, scales, group + column);
      // So that weights are powers of two.
      store_words(group + column, (Words)(scales * (LOG2_E / std::sqrt(float(dim_)))));
    }
  }

  Index positions_, dim_, width_;
  Matrix<const float> queries_;
  Matrix<float> out_;
  char* strips_;
};

static void attention(const Tiles& given) {
  constexpr Index TASK_QUERIES = 128;
  const Index heads = given.tiles * given.heads, parts = divide_up(given.positions, TASK_QUERIES);
  char* storage = scratch<char, TileHead>(heads * TileHead::bytes(given) + sizeof(Strip));
  Team::run(true, [&](Team& team) {
    team.share(heads, [&](Index index) { TileHead(given, index, storage).round_keys_and_values(); });
    team.share(heads * parts, [&](Index task) {
      const TileHead head(given, task / parts, storage);
      const Index first = task % parts * TASK_QUERIES;
      for (Index row = first; row < std::min(given.positions, first + TASK_QUERIES); row += COLUMNS)
        head.attend(row);
    });
  });
}

}  // namespace int16::tiles
