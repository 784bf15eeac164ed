// Integer dot products within each 32-bit word, by one instruction where the CPU has VNNI.
#pragma once

#include "vector.h"

typedef uint32_t __attribute__((may_alias)) Word;
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

// Adds each word's two products of int16 values.
INLINE Ints add_pairs(Ints sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
  // GCC 12 copies the sums to another register around each use of the intrinsic.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__AVX512BW__) && LANES == 16
  return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__) && LANES == 8
  return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__SSE2__) && LANES == 4
  return sums + (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const Ints low = ((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16);
  return sums + low + ((Ints)a >> 16) * ((Ints)b >> 16);
#endif
}

// By Winograd's identity, a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1. This adds the first
// term: one multiplication where there were two. Each sum in brackets must fit int16.
INLINE Ints add_crossed_pairs(Ints sums, Words a0, Words a1, Words b0, Words b1) {
#if defined(__AVX512VNNI__)
  // One block with registers of its own, or GCC adds far ahead and moves the sums about.
  asm("vpaddw %1, %4, %%zmm30; vpaddw %2, %3, %%zmm31; vpdpwssd %%zmm30, %%zmm31, %0"
      : "+v"(sums)
      : "v"(a0), "v"(a1), "v"(b0), "v"(b1)
      : "xmm30", "xmm31");
  return sums;
#else
  return add_pairs(sums, (Words)((Shorts)a0 + (Shorts)b1), (Words)((Shorts)a1 + (Shorts)b0));
#endif
}

// Adds each word's four products of bytes.
INLINE Ints add_quads(Ints sums, Words unsigned_bytes, Words signed_bytes) {
#ifdef __AVX512VNNI__
  return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
#else
  // Through 16 bits, since the instruction that multiplies bytes directly saturates.
  typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * LANES)));
  const UnsignedShorts a = (UnsignedShorts)unsigned_bytes, b = (UnsignedShorts)signed_bytes;
  sums = add_pairs(sums, (Words)(a & 0xff), (Words)((Shorts)(b << 8) >> 8));
  return add_pairs(sums, (Words)(a >> 8), (Words)((Shorts)b >> 8));
#endif
}
