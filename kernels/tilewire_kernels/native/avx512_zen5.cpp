// The bfloat16 build for AMD's Zen 5: as Zen 4's, with shapes for its larger L1 cache,
// and with squeezed weights.
#define ZEN 5
#include "avx512.cpp"
