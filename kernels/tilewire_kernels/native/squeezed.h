// bfloat16 weights in 12.5 bits each, without loss, since a decode step waits for memory.
//
// A weight's high byte, which is its sign and most of its exponent, takes few values among its
// neighbours. So a group lists its 16 commonest, and four bits choose among them. The rare weight
// with another is an exception, and is patched. The products get the very words of pairs.h.
#pragma once

#include "pairs.h"

class alignas(64) SqueezedGroup {
 public:
  static constexpr Index WEIGHTS = 2 * LINE_WORDS * PANEL;

  // From a group as pairs.h has it. False if it has too many exceptions.
  bool fill(const uint16_t* weights) {
    uint16_t counts[256] = {};
    for (Index i = 0; i < WEIGHTS; ++i) ++counts[weights[i] >> 8];
    uint8_t seen[256] = {}, code_of[256] = {};
    Index kinds = 0;
    for (Index byte = 0; byte < 256; ++byte)
      if (counts[byte]) seen[kinds++] = byte;
    if (kinds > CODES)
      std::sort(seen, seen + kinds, [&](uint8_t a, uint8_t b) { return counts[a] > counts[b]; });
    std::copy_n(seen, CODES, high_bytes_);
    for (Index code = 0; code < std::min(kinds, CODES); ++code) code_of[seen[code]] = code;

    exceptions_ = 0;
    for (Index i = 0; kinds > CODES && i < WEIGHTS; ++i) {
      const uint8_t byte = weights[i] >> 8;
      if (high_bytes_[code_of[byte]] == byte) continue;
      if (exceptions_ == MOST_EXCEPTIONS) return false;
      exception_bytes_[exceptions_] = byte;
      exception_places_[exceptions_++] = i;
    }

    for (TwoRows* rows = rows_; rows < std::end(rows_); ++rows, weights += 2 * ROW_WEIGHTS)
      for (Index i = 0; i < ROW_WEIGHTS; ++i) {
        // Of every 16 bytes, `unpack` sends 8 to the row's left half and 8 to its right.
        const Index place = i / 16 * 8 + i % 8 + i / 8 % 2 * ROW_WEIGHTS / 2;
        const uint16_t first = weights[place], second = weights[place + ROW_WEIGHTS];
        rows->codes[i] = code_of[first >> 8] | code_of[second >> 8] << 4;
        rows->low_bytes[0][i] = first;
        rows->low_bytes[1][i] = second;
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
