// Products of int16 values, which many CPUs do at twice the rate of float32.
//
// Where adders have ports of their own, some sums are crossed: Winograd's identity trades half
// their multiplications for additions. In integers that is exact, so no result changes.
#pragma once

#include "int16_rounding.h"
#include "multiply.h"

namespace int16 {

constexpr Index STEP_WORDS = std::min(8, LANES);

// Two of three keep the adders as busy as the multipliers.
constexpr bool is_crossed(int sum) { return CROSSES && sum % 3 < 2; }

template <int HEIGHT, int VECTORS>
INLINE void multiply_step(Ints (&whole)[HEIGHT][VECTORS], const Word* x, const Word* weights) {
  constexpr Index COLUMNS = VECTORS * LANES;
  if constexpr (CROSSES) {
#pragma GCC unroll 4
    for (Index k = 0; k < STEP_WORDS; k += 2, x += 2, weights += 2 * COLUMNS) {
      Words even[VECTORS], odd[VECTORS];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) {
        even[v] = read_as<Words>(weights + v * LANES);
        odd[v] = read_as<Words>(weights + COLUMNS + v * LANES);
      }
#pragma GCC unroll 16
      for (int r = 0; r < HEIGHT; ++r) {
        const Words first = x[r * LANES] + Words{}, second = x[r * LANES + 1] + Words{};
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v)
          whole[r][v] = is_crossed(r * VECTORS + v)
                            ? add_crossed_pairs(whole[r][v], first, second, even[v], odd[v])
                            : add_pairs(add_pairs(whole[r][v], even[v], first), odd[v], second);
      }
    }
  } else {
#pragma GCC unroll 1
    for (Index k = 0; k < STEP_WORDS; ++k, ++x, weights += COLUMNS) {
      Words columns[VECTORS];
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) columns[v] = read_as<Words>(weights + v * LANES);
#pragma GCC unroll 8
      for (int r = 0; r < HEIGHT; ++r) {
        const Words pair = x[r * LANES] + Words{};
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; ++v) whole[r][v] = add_pairs(whole[r][v], columns[v], pair);
      }
    }
  }
}

// sums[HEIGHT, COLUMNS] (+)= x * a group of weights, of which `depth` values are left.
// It prefetches the strips that follow `x`. `fetch(step)` runs before every STEP_WORDS rows, so
// that the caller's prefetches too hide among the products.
template <int HEIGHT, int VECTORS, Index ROWS, class Fetch>
INLINE void multiply(const StripOf<ROWS>& x, const Word* weights, Index depth, float* sums,
                     bool resume, Fetch fetch) {
  constexpr Index COLUMNS = VECTORS * LANES;
  Ints whole[HEIGHT][VECTORS];  // with `= {}`, GCC may leave them in memory
#pragma GCC unroll 32
  for (int i = 0; i < HEIGHT * VECTORS; ++i) {
    const int r = i / VECTORS, v = i % VECTORS;
    const Words surplus = read_as<Words>(weights + COLUMNS + v * LANES);
    whole[r][v] = is_crossed(i) ? (Ints)(-surplus - x.surpluses[r]) : Ints{};
  }
  const auto& next = (&x)[1];
  prefetch<L1>(&next, next.bytes(0));
  const Word *row = weights + HEADER_ROWS * COLUMNS, *ahead = next.words[0][0];
  const size_t steps = words_for(std::min(depth, GROUP)) / STEP_WORDS;
  for (size_t step = 0; step < steps; ++step, row += STEP_WORDS * COLUMNS) {
    fetch(step);
    prefetch<L1>(ahead, STEP_WORDS * ROWS * sizeof(Word));
    ahead += STEP_WORDS * ROWS;
    const size_t k = step * STEP_WORDS;
    multiply_step(whole, x.words[k / LANES][0] + k % LANES, row);
  }
#pragma GCC unroll 32
  for (int i = 0; i < HEIGHT * VECTORS; ++i) {
    const int r = i / VECTORS, v = i % VECTORS;
    const Floats scale = read_as<Floats>(weights + v * LANES) * x.scales[r];
    const Floats before = resume ? load(sums + i * LANES) : Floats{};
    store(sums + i * LANES, fused(__builtin_convertvector(whole[r][v], Floats), scale, before));
  }
}

}  // namespace int16
