// AVX-512 with dot products of bytes, which setup.py's flags turn on.
#include "avx512.cpp"
