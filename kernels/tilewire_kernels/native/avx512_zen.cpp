// The bfloat16 build for AMD's cores, whose adders would idle while int16 products run.
#define SPARE_ADDERS
#include "avx512.cpp"
