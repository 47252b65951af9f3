// The layer norm of a sum, in one pass over memory. reference/norm.py states the maths.
#include <cmath>

#include "problems.h"
#include "tile.h"

using simd::kLanes;
using simd::Wide;

struct Norm {
  int64_t rows, width;
  Numbers input, residual, gates, output;  // the residual's and the gates' data may be null
  const float *gain, *shift;
  float eps, limit;
};

constexpr int64_t kWidestRow = 4096;  // mirrored in cpu/bindings.py

// Calls visit(first channel, count) for each vector of a row. The count is a constant for all but the last.
template <typename Visit>
static INLINED void for_each_vector(int64_t width, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) visit(i, kLanes);
  if (i < width) visit(i, width - i);
}

static INLINED Wide read(const Numbers& numbers, int64_t row, int64_t i, int64_t count) {
  Wide result;
  numbers.typed([&](const auto* first) ALWAYS_INLINE { result = simd::load_first(first + row * numbers.pitch + i, count); });
  return result;
}

// Of the row's differences from `mean`. It keeps several sums, so that no addition waits for the one before.
static INLINED float sum_of_squares(const float* row, int64_t width, float mean) {
  const auto difference = [=](int64_t i) ALWAYS_INLINE { return simd::load(row + i) - mean; };
  Wide sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes) {
    UNROLLED for (int j = 0; j < 4; ++j) sums[j] += difference(i + j * kLanes) * difference(i + j * kLanes);
  }
  for (; i < width; i += kLanes) {
    const Wide rest = simd::first_or(difference(i), width - i, Wide{});
    sums[0] += rest * rest;
  }
  return simd::sum<kLanes>((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void normalise(const Norm p, int64_t begin, int64_t end) {
  alignas(64) float total[kWidestRow];
  const Wide limit = simd::splat(p.limit);
  for (int64_t row = begin; row < end; ++row) {
    Wide sums = {};
    for_each_vector(p.width, [&](int64_t i, int64_t count) ALWAYS_INLINE {
      Wide x = read(p.input, row, i, count);
      if (p.gates.data) {
        const Wide kept = simd::sigmoid(read(p.gates, row, i, count)) * read(p.residual, row, i, count);
        x = kept + simd::sigmoid(read(p.gates, row, p.width + i, count)) * x;
      } else if (p.residual.data) {
        x += read(p.residual, row, i, count);
      }
      x = simd::at_most(simd::at_least(x, -limit), limit);
      simd::store(total + i, x);
      sums += x;
    });
    const float mean = simd::sum<kLanes>(sums) / p.width;
    const float scale = 1 / std::sqrt(sum_of_squares(total, p.width, mean) / p.width + p.eps);
    p.output.typed([&](auto* output) ALWAYS_INLINE {
      for_each_vector(p.width, [&](int64_t i, int64_t count) ALWAYS_INLINE {
        const Wide normed = (simd::load(total + i) - mean) * scale;
        const Wide y = normed * simd::load_first(p.gain + i, count) + simd::load_first(p.shift + i, count);
        simd::store_first(output + row * p.output.pitch + i, y, count);
      });
    });
  }
}

extern "C" void add_layer_norm(const Norm* p, char*, const Threads* threads) {
  parallel_for_ranges(*threads, p->rows, p->width, [=](int64_t begin, int64_t end) { normalise(*p, begin, end); });
}
