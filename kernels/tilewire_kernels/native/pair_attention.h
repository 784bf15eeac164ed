// Attention by bfloat16 dot products, with sums and the softmax in float32.
// A page of keys is [head_dim / 2, BLOCK, 2], and one of values [head_dim / PANEL, BLOCK / 2,
// PANEL, 2]: each word holds two neighbours along what a product sums over.
#pragma once

#include "pages.h"
#include "pairs.h"

static_assert(BLOCK == PANEL && BLOCK == 2 * LINE_WORDS);
constexpr Index SQUARE_WORDS = LINE_WORDS * PANEL;  // a page's part for 32 of its dimensions

INLINE void store_token(Bfloat16* keys, Bfloat16* values, Index offset, const Bfloat16* key,
                        const Bfloat16* value, Index dim) {
  for (Index d = 0; d < dim; d += 2) std::memcpy(keys + d * BLOCK + 2 * offset, key + d, 4);
  const __mmask32 half = offset % 2 ? 0xaaaaaaaa : 0x55555555;
  for (Index d = 0; d < dim; d += LANES) {
    const Words high = (Words)load(value + d);
    Bfloat16* target = values + 2 * (d / PANEL * SQUARE_WORDS + offset / 2 * PANEL + d % PANEL);
    _mm512_mask_storeu_epi16(target, half, (__m512i)(high | high >> 16));
  }
}

// Overwrites the start of `scores` with unnormalized bfloat16 weights, and returns their sum.
INLINE float soften_to_pairs(float* scores, Index visible, Index padded, float scale) {
  std::fill(scores + visible, scores + padded, -INFINITY);
  Floats left = splat(-INFINITY), right = left, sum{};
  for (Index i = 0; i < padded; i += PANEL) {
    left = _mm512_max_ps(load(scores + i), left);
    right = _mm512_max_ps(load(scores + i + LANES), right);
  }
  const float peak = _mm512_reduce_max_ps(larger(left, right)) * scale;
#pragma GCC unroll 2
  for (Index i = 0; i < padded; i += PANEL) {
    left = rough_power_of_two(load(scores + i) * scale - peak, -127);
    right = rough_power_of_two(load(scores + i + LANES) * scale - peak, -127);
    store(scores + i / 2, (Floats)_mm512_cvtne2ps_pbh(right, left));
    sum += left + right;
  }
  return _mm512_reduce_add_ps(sum);
}

template <int ROWS>
static void attend_strip(const AttentionTask<Bfloat16>& task, Index first) {
  const Index dim = task.paged.head_dim, squares = dim / PANEL;
  const Index reach = task.visible(first + ROWS - 1), blocks = divide_up(reach, BLOCK);
  const Index stride = score_stride(reach);
  const Matrix<float> scores{scratch<float, struct Scores>(ROWS * stride), stride};
  auto words = [](const void* data) { return static_cast<const Word*>(data); };

  alignas(64) Word queries[ROWS * MAX_HEAD_DIM / 2];
  for (Index r = 0; r < ROWS; ++r)
    std::memcpy(queries + r * MAX_HEAD_DIM / 2, task.query(first + r), dim * sizeof(Bfloat16));

  for (Index block = 0; block < blocks; ++block) {
    Prefetch ahead(block + 1 < blocks ? task.keys(block + 1) : task.values(0), PANEL_ROW_BYTES);
    const Word* keys = words(task.keys(block));
    PairSums<ROWS> sums;
    for (Index s = 0; s < squares; ++s)
      sums.add(queries + s * LINE_WORDS, MAX_HEAD_DIM / 2, keys + s * SQUARE_WORDS, ahead);
    sums.write(scores.at(0, block * BLOCK));
  }

  float totals[ROWS];
  const float scale = LOG2_E / std::sqrt(float(dim));  // so that weights are powers of two
  for (Index r = 0; r < ROWS; ++r)
    totals[r] = soften_to_pairs(scores.row(r), task.visible(first + r), blocks * BLOCK, scale);

  for (Index s = 0; s < squares; ++s) {
    auto square = [&](Index block) { return words(task.values(block)) + s * SQUARE_WORDS; };
    // Slots past `reach` hold leftovers, maybe NaN, which even a zero weight would let through.
    alignas(64) Word last[SQUARE_WORDS];
    const Word* stored = square(blocks - 1);
    for (Index i = 0; i < SQUARE_WORDS; i += LANES) {
      const Index left = reach - (blocks - 1) * BLOCK - i / PANEL * 2;
      const uint32_t kept = left > 1 ? ~0u : left == 1 ? 0xffff : 0;
      _mm512_store_si512(last + i, (__m512i)(read_as<Words>(stored + i) & kept));
    }

    PairSums<ROWS> sums;
    for (Index block = 0; block < blocks; ++block) {
      Prefetch ahead(square(std::min(block + 2, blocks - 1)), PANEL_ROW_BYTES);
      const Word* values = block + 1 < blocks ? square(block) : last;
      sums.add(words(scores.data) + block * LINE_WORDS, stride, values, ahead);
    }
    alignas(64) float mixed[ROWS * PANEL];
    sums.write({mixed, PANEL});
    for (Index r = 0; r < ROWS; ++r) {
      Bfloat16* target = task.target(first + r) + s * PANEL;
      for (Index d : {0, LANES}) store(target + d, load(mixed + r * PANEL + d) / totals[r]);
    }
  }
}

static void attend(Team& team, const std::vector<AttentionTask<Bfloat16>>& tasks) {
  team.share(tasks.size(), [&](Index i) {
    const auto& task = tasks[i];
    for (Index row = 0; row < task.rows; row += STRIP_ROWS)
      with_height<STRIP_ROWS>(task.rows - row, [&](auto rows) { attend_strip<rows()>(task, row); });
  });
}
