// AVX-512 with dot products of bfloat16 pairs and of bytes (VNNI), which setup.py's flags turn on.
#include "avx512.cpp"
