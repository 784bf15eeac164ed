#pragma once

#include <cmath>

#include "vector.h"

template <class T>
static void rms_norm(const T* x, const T* weight, T* out, Index rows, Index width, float epsilon) {
#pragma omp parallel for if (rows > 32)
  for (Index row = 0; row < rows; ++row) {
    const T* source = x + row * width;
    Floats squares{};
    for (Index i = 0; i < width; i += LANES) {
      const Floats value = load(source + i, width - i);
      squares += value * value;
    }
    const float scale = 1.f / std::sqrt(sum_of(squares) / width + epsilon);
    for (Index i = 0; i < width; i += LANES) {
      const Index count = width - i;
      store(out + row * width + i, load(source + i, count) * scale * load(weight + i, count), count);
    }
  }
}
