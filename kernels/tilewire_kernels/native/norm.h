#pragma once

#include <algorithm>
#include <cmath>

#include "team.h"

constexpr Index NORM_ROWS = 32;  // in a task

// A layer norm if it has a bias, otherwise an RMS norm. Both arrays have the type of the output.
struct Norm {
  const void *weight, *bias;
  float epsilon;
};

template <class In, class T>
static void normalize_row(const Norm& norm, const In* x, T* out, Index width) {
  const T *weight = static_cast<const T*>(norm.weight), *bias = static_cast<const T*>(norm.bias);
  Floats sum{}, squares{}, lanes;
  for (int lane = 0; lane < LANES; ++lane) lanes[lane] = lane;
  for (Index i = 0; bias && i < width; i += LANES) sum += load(x + i, width - i);
  const float mean = sum_of(sum) / width;
  for (Index i = 0; i < width; i += LANES) {
    Floats value = load(x + i, width - i) - mean;
    if (width - i < LANES) value = lanes < float(width - i) ? value : Floats{};
    squares += value * value;
  }
  const float scale = 1.f / std::sqrt(sum_of(squares) / width + norm.epsilon);
  for (Index i = 0; i < width; i += LANES) {
    const Index count = width - i;
    const Floats value = (load(x + i, count) - mean) * scale * load(weight + i, count);
    store(out + i, bias ? value + load(bias + i, count) : value, count);
  }
}

template <class In, class T>
static void normalize(Team& team, const Norm& norm, const In* x, T* out, Index rows, Index width) {
  team.share(divide_up(rows, NORM_ROWS), [&](Index task) {
    for (Index row = task * NORM_ROWS; row < std::min(rows, (task + 1) * NORM_ROWS); ++row)
      normalize_row(norm, x + row * width, out + row * width, width);
  });
}
