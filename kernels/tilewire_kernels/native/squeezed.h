// bfloat16 weights in 12.5 bits each, without loss, since a decode step waits for memory.
//
// A weight's high byte, which is its sign and most of its exponent, takes few values among its
// neighbours. So a group lists its 16 commonest, and four bits choose among them. The rare weight
// with another is an exception, and is patched. The products get the very words of pairs.h.
#pragma once

#include <functional>

#include "pairs.h"

class alignas(64) SqueezedGroup {
 public:
  static constexpr Index WEIGHTS = 2 * LINE_WORDS * PANEL;

  // From a group as pairs.h has it. False if it has too many exceptions.
  bool fill(const uint16_t* weights) {
    __m512i highs[LINE_WORDS];
    for (Index k = 0; k < LINE_WORDS; ++k) {
      const __m512i left = _mm512_loadu_si512(weights + k * ROW_WEIGHTS);
      const __m512i right = _mm512_loadu_si512(weights + k * ROW_WEIGHTS + ROW_WEIGHTS / 2);
      highs[k] = _mm512_packus_epi16(_mm512_srli_epi16(left, 8), _mm512_srli_epi16(right, 8));
      const __m512i mask = _mm512_set1_epi16(0xff);
      const __m512i lows = _mm512_packus_epi16(left & mask, right & mask);
      _mm512_store_si512(rows_[k / 2].low_bytes[k % 2], lows);
    }
    const bool are_all = list_commonest(highs);

    for (Index k = 0; k < LINE_WORDS; k += 2) {
      __m512i codes{};
      for (Index code = 0; code < CODES; ++code)
        for (Index row = 0; row < 2; ++row) {
          const __mmask64 found = places_of(high_bytes_[code], highs[k + row]);
          codes |= _mm512_maskz_set1_epi8(found, code << 4 * row);
        }
      _mm512_store_si512(rows_[k / 2].codes, codes);
    }

    exceptions_ = 0;
    for (Index i = 0; !are_all && i < WEIGHTS; ++i) {
      const uint8_t byte = weights[i] >> 8;
      if (std::count(high_bytes_, high_bytes_ + CODES, byte)) continue;
      if (exceptions_ == MOST_EXCEPTIONS) return false;
      exception_bytes_[exceptions_] = byte;
      exception_places_[exceptions_++] = i;
    }
    return true;
  }

  bool has_exceptions() const { return exceptions_; }

  // Calls `use(k, left, right)` with each row's halves, in which the exceptions are still wrong.
  template <class Use>
  __attribute__((always_inline)) void unpack(Use use) const {
    const __m512i table = _mm512_broadcast_i32x4(read_as<__m128i>(high_bytes_));
#pragma GCC unroll 2
    for (Index k = 0; k < LINE_WORDS; k += 2)
#pragma GCC unroll 2
      for (int row = 0; row < 2; ++row) {
        const Words codes = (read_as<Words>(rows_[k / 2].codes) >> 4 * row) & 0x0f0f0f0f;
        const __m512i high = _mm512_shuffle_epi8(table, (__m512i)codes);
        const __m512i low = read_as<__m512i>(rows_[k / 2].low_bytes[row]);
        use(k + row, _mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high));
      }
  }

  void restore(Word* words) const {
    unpack([&](Index k, __m512i left, __m512i right) {
      _mm512_storeu_si512(words + k * PANEL, left);
      _mm512_storeu_si512(words + k * PANEL + LANES, right);
    });
    for (Index i = 0; i < exceptions_; ++i)
      reinterpret_cast<uint8_t*>(words)[2 * exception_places_[i] + 1] = exception_bytes_[i];
  }

 private:
  static constexpr Index CODES = 16, MOST_EXCEPTIONS = 15, ROW_WEIGHTS = 2 * PANEL;

  struct alignas(64) TwoRows {
    uint8_t codes[ROW_WEIGHTS];  // the first row's in the low four bits
    uint8_t low_bytes[2][ROW_WEIGHTS];
  };

  static __mmask64 places_of(uint8_t byte, __m512i row) {
    return _mm512_cmpeq_epi8_mask(row, _mm512_set1_epi8(byte));
  }

  // True if the rows have no other. With fewer kinds than codes, the last fills the list, and
  // gets the code with all bits set.
  bool list_commonest(const __m512i (&highs)[LINE_WORDS]) {
    std::pair<int, uint8_t> counted[256];
    __mmask64 done[LINE_WORDS] = {};
    Index kinds = 0;
    for (Index k = 0; k < LINE_WORDS; ++k)
      while (~done[k]) {
        const uint8_t byte = reinterpret_cast<const uint8_t*>(highs + k)[__builtin_ctzll(~done[k])];
        int count = 0;
        for (Index row = 0; row < LINE_WORDS; ++row) {
          const __mmask64 found = places_of(byte, highs[row]);
          done[row] |= found;
          count += __builtin_popcountll(found);
        }
        counted[kinds++] = {count, byte};
      }
    if (kinds > CODES) std::sort(counted, counted + kinds, std::greater());
    for (Index code = 0; code < CODES; ++code)
      high_bytes_[code] = counted[std::min(code, kinds - 1)].second;
    return kinds <= CODES;
  }

  uint8_t high_bytes_[CODES], exceptions_, exception_bytes_[MOST_EXCEPTIONS];
  uint16_t exception_places_[MOST_EXCEPTIONS];
  TwoRows rows_[LINE_WORDS / 2];
};
static_assert(sizeof(SqueezedGroup) == 400 * sizeof(Word));  // packing.py makes the room

struct SqueezedPairs : Bfloat16Pairs {
  using Weights = SqueezedGroup;
  static constexpr Index ROW_BYTES = sizeof(Weights) / LINE_WORDS;

  template <int HEIGHT>
  __attribute__((flatten)) static void multiply(const Inputs* x, const Weights* weights,
                                                Index groups, Prefetch ahead, Matrix<float> out) {
    PairSums<HEIGHT> sums;
    for (; groups--; ++x, ++weights)
      if (weights->has_exceptions()) {
        alignas(64) Word words[LINE_WORDS * PANEL];
        weights->restore(words);
        sums.add(x->lines[0], LINE_WORDS, words, ahead);
      } else {
        weights->unpack([&](Index k, __m512i left, __m512i right) {
          ahead.advance();
          sums.add(x->lines[0] + k, LINE_WORDS, (__m512bh)left, (__m512bh)right);
        });
      }
    sums.write(out);
  }
};
