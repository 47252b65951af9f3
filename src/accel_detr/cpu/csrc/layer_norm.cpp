// layer_norm(x + residual), in one pass over memory.
#include <cmath>

#include "parallel.h"
#include "problems.h"

using simd::kLanes;
using simd::Wide;

template <typename T>
static void normalise(const T* x, const T* residual, const float* gain, const float* shift, float eps, T* output,
                      int64_t width) {
  const auto sum_at = [=](int64_t i) {
    return residual ? simd::load(x + i) + simd::load(residual + i) : simd::load(x + i);
  };
  Wide sums = {}, squares = {};
  for (int64_t i = 0; i < width; i += kLanes) sums += sum_at(i);
  const float mean = simd::sum<kLanes>(sums) / width;
  for (int64_t i = 0; i < width; i += kLanes) squares += (sum_at(i) - mean) * (sum_at(i) - mean);
  const float scale = 1 / std::sqrt(simd::sum<kLanes>(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    simd::store(output + i, (sum_at(i) - mean) * scale * simd::load(gain + i) + simd::load(shift + i));
  }
}

// `x`, `residual` and `output` are [rows, width] and have one type. The width is a multiple of kLanes, and `residual`
// may be null.
extern "C" void add_layer_norm(const Numbers* x, void* residual, const float* gain, const float* shift, float eps,
                               void* output, int64_t rows, int64_t width, const Threads* threads) {
  constexpr int64_t kRowsPerTask = 128;
  x->typed([&](auto* first) {
    using Pointer = decltype(first);
    parallel_for(*threads, divide_up(rows, kRowsPerTask), [=](int64_t task) {
      for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
        const Pointer second = residual ? static_cast<Pointer>(residual) + row * width : nullptr;
        normalise(first + row * width, second, gain, shift, eps, static_cast<Pointer>(output) + row * width, width);
      }
    });
  });
}
