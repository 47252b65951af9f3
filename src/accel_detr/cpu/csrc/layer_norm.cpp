// layer_norm(x + residual), in one pass over memory.
#include <cmath>

#include "parallel.h"
#include "simd.h"

using simd::kLanes;
using simd::Wide;

// The tensors are [rows, width] and [width], and the width is a multiple of kLanes. `residual` may be null.
extern "C" void add_layer_norm(const float* x, const float* residual, const float* gain, const float* shift, float eps,
                               float* output, int64_t rows, int64_t width, const Threads* threads) {
  constexpr int64_t kRowsPerTask = 128;
  parallel_for(*threads, divide_up(rows, kRowsPerTask), [=](int64_t task) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      float* y = output + row * width;
      Wide sums = {}, squares = {};
      for (int64_t i = 0; i < width; i += kLanes) {
        Wide sum = simd::load(x + row * width + i);
        if (residual) sum += simd::load(residual + row * width + i);
        simd::store(y + i, sum);
        sums += sum;
      }
      const float mean = simd::sum<kLanes>(sums) / width;
      for (int64_t i = 0; i < width; i += kLanes) squares += (simd::load(y + i) - mean) * (simd::load(y + i) - mean);
      const float scale = 1 / std::sqrt(simd::sum<kLanes>(squares) / width + eps);
      for (int64_t i = 0; i < width; i += kLanes) {
        simd::store(y + i, (simd::load(y + i) - mean) * scale * simd::load(gain + i) + simd::load(shift + i));
      }
    }
  });
}
