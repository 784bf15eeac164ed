// Each row's token from its logits, as drawing.py defines it.
//
// Nothing is sorted: top-k and top-p find their cuts by bisection, in 32 passes over one row. A
// pass skips each group whose peak is under the cut, and most are.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "team.h"

struct Draw {
  const uint8_t* allowed;
  Index allowed_bytes, top_k;
  double gain, top_p, group_chance, member_chance;
};

// One row's logits, and later their weights, in this thread's scratch.
class Candidates {
 public:
  // What is not allowed, NaN or past the end becomes -inf.
  Candidates(const float* logits, Index size, const Draw& draw)
      : groups_(divide_up(size, GROUP)),
        values_(scratch<float, Candidates>(groups_ * (GROUP + 2))),
        peaks_(values_ + groups_ * GROUP),
        sums_(peaks_ + groups_) {
    Words lane_bits;
    for (int lane = 0; lane < LANES; ++lane) lane_bits[lane] = 1u << lane;
    for (Index group = 0; group < groups_; ++group) {
      const float* source = logits + group * GROUP;
      float ragged[GROUP];
      if (const Index rest = size - group * GROUP; rest < GROUP) {
        std::fill(std::copy_n(source, rest, ragged), ragged + GROUP, -INFINITY);
        source = ragged;
      }
      uint32_t bits[GROUP / 32] = {};
      const Index first = group * sizeof bits;
      if (first < draw.allowed_bytes)
        std::memcpy(bits, draw.allowed + first,
                    std::min<Index>(sizeof bits, draw.allowed_bytes - first));
      fill(group, [&](Index i) {
        const Floats value = larger(load(source + i), splat(-INFINITY));
        if (!draw.allowed) return value;
        return (lane_bits & (bits[i / 32] >> i % 32)) != 0 ? value : splat(-INFINITY);
      });
    }
  }

  Index likeliest() const {
    const float* first = values_ + (std::max_element(peaks_, peaks_ + groups_) - peaks_) * GROUP;
    return std::max_element(first, first + GROUP) - values_;
  }

  float operator[](Index token) const { return values_[token]; }

  // The highest cut that leaves `count` tokens or more.
  float cut_by_count(Index count) {
    return highest_cut(-INFINITY_BITS, [&](float cut) { return sum_from<true>(cut) >= count; });
  }

  // Turns logits into weights, of which the largest is 1. Those under `cut` get 0.
  void weigh(float cut, float best, float gain) {
    for (Index group = 0; group < groups_; ++group) {
      const float* source = values_ + group * GROUP;
      if (peaks_[group] < cut)
        peaks_[group] = 0;  // so its values are never read again
      else
        fill(group, [&](Index i) {
          const Floats value = load(source + i);
          return value >= cut ? power_of_two((value - best) * (gain * LOG2_E)) : Floats{};
        });
    }
  }

  double weight() { return sum_from<false>(FLT_MIN); }

  // The highest cut that leaves the `needed` weight or more.
  float cut_by_weight(double needed) {
    return highest_cut(FLT_MIN_BITS, [&](float cut) { return sum_from<false>(cut) >= needed; });
  }

  Index pick(float cut, const Draw& draw) {
    sum_from<false>(cut);
    const Index group = pick_among(sums_, groups_, 0, draw.group_chance);
    return group * GROUP + pick_among(values_ + group * GROUP, GROUP, cut, draw.member_chance);
  }

 private:
  static constexpr Index GROUP = 256;  // as in drawing.py, so that both draw the same tokens
  static constexpr Index CHAINS = 4;   // of additions or comparisons, to hide their latency
  static constexpr Index FLT_MIN_BITS = 0x00800000, INFINITY_BITS = 0x7f800000;

  template <class Value>
  void fill(Index group, Value value_at) {
    float* target = values_ + group * GROUP;
    Floats peaks[CHAINS];
    std::fill_n(peaks, CHAINS, splat(-INFINITY));
    for (Index i = 0; i < GROUP; i += CHAINS * LANES)
#pragma GCC unroll 4
      for (Index chain = 0; chain < CHAINS; ++chain) {
        const Floats value = value_at(i + chain * LANES);
        store(target + i + chain * LANES, value);
        peaks[chain] = larger(value, peaks[chain]);
      }
    peaks_[group] = largest_of(larger(larger(peaks[0], peaks[1]), larger(peaks[2], peaks[3])));
  }

  // Of the values from `cut` up, or their count. Leaves each group's in `sums_`.
  template <bool COUNT>
  double sum_from(float cut) {
    double total = 0;
    for (Index group = 0; group < groups_; ++group) {
      sums_[group] = 0;
      if (peaks_[group] < cut) continue;
      Floats sums[CHAINS] = {};
      for (Index i = 0; i < GROUP; i += CHAINS * LANES)
#pragma GCC unroll 4
        for (Index chain = 0; chain < CHAINS; ++chain) {
          const Floats value = load(values_ + group * GROUP + i + chain * LANES);
          sums[chain] += (Floats)((Ints)(COUNT ? splat(1) : value) & (value >= cut));
        }
      total += sums_[group] = sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    return total;
  }

  // Floats of one sign are ordered as their bits are, so this bisects those, from `low` up.
  template <class Test>
  static float highest_cut(Index low, Test leaves_enough) {
    auto float_at = [](Index place) {
      const uint32_t bits = place < 0 ? 0x80000000 - place : place;
      return read_as<float>(&bits);
    };
    for (Index high = INFINITY_BITS; high - low > 1;) {
      const Index middle = (low + high) / 2;
      (leaves_enough(float_at(middle)) ? low : high) = middle;
    }
    return float_at(low);
  }

  static Index pick_among(const float* weights, Index count, float cut, double chance) {
    auto kept = [&](Index i) { return weights[i] >= cut ? weights[i] : 0.; };
    double total = 0, passed = 0;
    for (Index i = 0; i < count; ++i) total += kept(i);
    Index picked = 0;
    while (picked < count - 1 && (passed += kept(picked)) < total * chance) ++picked;
    return picked;
  }

  const Index groups_;
  float *const values_, *const peaks_, *const sums_;
};

static Index draw_token(const float* logits, Index size, const Draw& draw) {
  Candidates row(logits, size, draw);
  const Index likeliest = row.likeliest();
  const float best = row[likeliest];
  if (!draw.gain || std::isinf(best)) return likeliest;
  const bool has_top_k = 0 < draw.top_k && draw.top_k < size;
  row.weigh(has_top_k ? row.cut_by_count(draw.top_k) : -INFINITY, best, draw.gain);
  if (draw.top_p >= 1) return row.pick(FLT_MIN, draw);
  const double needed = draw.top_p * row.weight();
  return needed <= 1 ? likeliest : row.pick(row.cut_by_weight(needed), draw);
}
