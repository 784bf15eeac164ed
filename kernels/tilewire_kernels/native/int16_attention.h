// Attention within vision tiles by int16 products. A head's keys and values are rounded once, as
// the weights of two linear layers, with the softmax between them in float32.
#pragma once

#include "float_attention.h"
#include "int16.h"

namespace int16 {

static_assert(MAX_HEAD_DIM <= GROUP);
constexpr Index TASK_QUERIES = 96;

struct Tiles {
  const float* qkv;  // [tiles * positions, 3, heads, head_dim]
  float* out;        // [tiles * positions, heads, head_dim]
  Index tiles, positions, heads, head_dim;
};

class TileHead {
 public:
  // `index` runs over the heads of all tiles, and each has `words(given)` of `storage`.
  TileHead(const Tiles& given, Index index, Word* storage)
      : positions_(given.positions), dim_(given.head_dim), width_(given.heads * dim_) {
    const Index first = index / given.heads * positions_, column = index % given.heads * dim_;
    queries_ = Matrix<const float>{given.qkv, 3 * width_}.at(first, column);
    out_ = Matrix<float>{given.out, width_}.at(first, column);
    keys_ = storage + index * words(given);
    values_ = keys_ + divide_up(positions_, COLUMNS) * panel_words(dim_);
  }

  static Index words(const Tiles& given) {
    return divide_up(given.positions, COLUMNS) * panel_words(given.head_dim) +
           divide_up(given.head_dim, COLUMNS) * panel_words(given.positions);
  }

  void round_keys() const {
    const Matrix<const float> keys = queries_.at(0, width_);
    for (Index key = 0; key < positions_; ++key) {
      prefetch<L1>(keys.row(key + 8), dim_ * sizeof(float));
      prefetch<L2>(keys.row(key) + width_, dim_ * sizeof(float));
      Word words[GROUP / 2], *column = keys_ + key / COLUMNS * panel_words(dim_) + key % COLUMNS;
      const float scale = round_group(keys.row(key), dim_, words);
      *column = read_as<Word>(&scale);
      for (Index k = 0; k < words_for(dim_); ++k) column[(1 + k) * COLUMNS] = words[k];
    }
  }

  void round_values() const {
    for (Index first = 0; first < positions_; first += GROUP)
      for (Index d = 0; d < dim_; d += LANES) {
        const Matrix<const float> values = queries_.at(first, 2 * width_ + d);
        const Index count = std::min(GROUP, positions_ - first);
        auto row = [&](Index i) { return i < count ? load(values.row(i), dim_ - d) : Floats{}; };
        Floats squares{}, scales;
        for (Index i = 0; i < count; ++i) squares += row(i) * row(i);
        for (int lane = 0; lane < LANES; ++lane) scales[lane] = scale_for(squares[lane]);

        Word* group = values_ + d / COLUMNS * panel_words(positions_) + first / GROUP * GROUP_WORDS;
        std::memcpy(group + d % COLUMNS, &scales, sizeof scales);
        const Floats inverse = 1.f / scales;
        for (Index k = 0; k < words_for(count); ++k) {
          const Index i = k + k / LANES * LANES;
          store_pairs(group + (1 + k) * COLUMNS + d % COLUMNS, row(i), row(i + LANES), inverse);
        }
      }
  }

  template <int HEIGHT>
  void attend(Index first) const {
    const Index padded = divide_up(positions_, COLUMNS) * COLUMNS;
    const Index stride = score_stride(padded);
    const Matrix<float> scores{scratch<float, struct Scores>(ROWS * stride), stride};
    Strip x;
    for (Index r = 0; r < HEIGHT; ++r) {
      x.fill(r, queries_.row(first + r), dim_);
      x.scales[r] *= LOG2_E / std::sqrt(float(dim_));  // so that weights are powers of two
      prefetch<L2>(queries_.row(first + r + ROWS), dim_ * sizeof(float));
      prefetch<L2>(out_.row(first + r), dim_ * sizeof(float));
    }
    for (Index key = 0; key < positions_; key += COLUMNS)
      stream<HEIGHT>(x, keys_ + key / COLUMNS * panel_words(dim_), dim_, scores.at(0, key), false);

    float totals[HEIGHT];
    // A floor far below what counts, so that no weight's square is denormal, which is slow.
    auto power = [](Floats score) { return rough_power_of_two(score, -50); };
    for (Index r = 0; r < HEIGHT; ++r) totals[r] = soften(scores.row(r), positions_, padded, power);

    alignas(64) float storage[HEIGHT * MAX_HEAD_DIM];
    const Matrix<float> mixed{storage, MAX_HEAD_DIM};
    for (Index key = 0; key < positions_; key += GROUP) {
      for (Index r = 0; r < HEIGHT; ++r) x.fill(r, scores.row(r) + key, positions_ - key);
      const Word* group = values_ + key / GROUP * GROUP_WORDS;
      for (Index d = 0; d < dim_; d += COLUMNS, group += panel_words(positions_))
        stream<HEIGHT>(x, group, positions_ - key, mixed.at(0, d), key > 0);
    }
    for (Index r = 0; r < HEIGHT; ++r)
      for (Index d = 0; d < dim_; d += LANES)
        store(out_.row(first + r) + d, load(mixed.row(r) + d) / totals[r], dim_ - d);
  }

 private:
  // A head's keys and values outgrow the L1 cache, and so come from L2 for every strip.
  template <int HEIGHT>
  static void stream(const Strip& x, const Word* group, Index depth, Matrix<float> sums,
                     bool resume) {
    const char* ahead = reinterpret_cast<const char*>(group) + 8 * ROW_BYTES;
    multiply<HEIGHT, 1>(x, group, depth, sums, resume,
                        [&](Index k) { prefetch<L1>(ahead + k * ROW_BYTES, ROW_BYTES); });
  }

  Index positions_, dim_, width_;
  Matrix<const float> queries_;
  Matrix<float> out_;
  Word *keys_, *values_;
};

static void tile_attention(const Tiles& given) {
  const Index heads = given.tiles * given.heads, parts = divide_up(given.positions, TASK_QUERIES);
  Word* storage = scratch<uint32_t, TileHead>(heads * TileHead::words(given));
  Team::run(true, [&](Team& team) {
    team.share(heads, [&](Index index) {
      const TileHead head(given, index, storage);
      head.round_keys();
      head.round_values();
    });
    team.share(heads * parts, [&](Index task) {
      const TileHead head(given, task / parts, storage);
      const Index first = task % parts * TASK_QUERIES;
      for (Index row = first; row < std::min(given.positions, first + TASK_QUERIES); row += ROWS)
        with_height<ROWS>(given.positions - row, [&](auto rows) { head.attend<rows()>(row); });
    });
  });
}

}  // namespace int16
