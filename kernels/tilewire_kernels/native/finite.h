// Looks for infinities and NaNs in one pass over memory, on the caller's thread alone.
#pragma once

#include "dot_products.h"

// `exponents` has those bits of a word that are all set in such values. Each lies within 16 bits.
static bool has_non_finite(const char* data, Index bytes, uint32_t exponents) {
  constexpr Index STEP = sizeof(Words), STREAMS = 4;  // the CPU fetches ahead in each
  const Index part = bytes / (STREAMS * STEP) * STEP;
  Shorts largest{};
  auto look_at = [&](const char* start, Index stride) {
#pragma GCC unroll 4
    for (Index i = 0; i < STREAMS; ++i) {
      const Shorts found = (Shorts)(read_as<Words>(start + i * stride) & exponents);
      largest = found > largest ? found : largest;
    }
  };
  for (Index at = 0; at < part; at += STEP) look_at(data + at, part);
  char rest[STREAMS * STEP] = {};
  std::memcpy(rest, data + STREAMS * part, bytes - STREAMS * part);
  look_at(rest, STEP);

  bool any = false;
  for (int half = 0; half < 2 * LANES; ++half) any |= largest[half] == int16_t(exponents >> 16);
  return any;
}
