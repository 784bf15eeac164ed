// The bfloat16 build for AMD's Zen 4, whose adders would idle while int16 products run.
#define ZEN 4
#include "avx512.cpp"
