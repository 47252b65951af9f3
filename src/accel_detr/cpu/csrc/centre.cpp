// The median token of a sequence, and what a linear layer makes of it.
#include <limits>

#include "parallel.h"
#include "problems.h"

using simd::kLanes;
using simd::Wide;

constexpr int kSamples = 32;

// Of evenly spaced tokens. NaN counts as infinite, and a median that is not finite becomes 0.
template <typename T>
static Wide median(const T* first, int64_t stride, int64_t channels) {
  const Wide infinity = simd::splat(std::numeric_limits<float>::infinity());
  Wide samples[kSamples], result = -infinity;
  for (int i = 0; i < kSamples; ++i) {
    const Wide sample = simd::load_first(first + i * stride, channels);
    samples[i] = sample == sample ? sample : infinity;
  }
  for (const Wide& candidate : samples) {
    simd::Integers smaller = {};
    for (const Wide& other : samples) smaller -= other < candidate;
    result = (smaller < kSamples / 2) & (candidate > result) ? candidate : result;
  }
  return result - result == 0.0f ? result : Wide{};
}

// x [tokens, depth], weights [columns, depth] -> centre [depth], and `weights * centre + bias`. The bias may be null.
extern "C" void centre_tokens(const Numbers* x, int64_t tokens, int64_t depth, const float* weights, const float* bias,
                              int64_t columns, float* centre, float* result, const Threads* threads) {
  constexpr int64_t kColumnsPerTask = 64;
  x->typed([&](const auto* first) {
    for (int64_t i = 0; i < depth; i += kLanes) {
      simd::store_first(centre + i, median(first + i, tokens / kSamples * depth, depth - i), depth - i);
    }
  });
  parallel_for(*threads, divide_up(columns, kColumnsPerTask), [=](int64_t task) {
    for (int64_t column = task * kColumnsPerTask; column < std::min(columns, (task + 1) * kColumnsPerTask); ++column) {
      Wide sums = {};
      for (int64_t i = 0; i < depth; i += kLanes) {
        sums += simd::load_first(weights + column * depth + i, depth - i) * simd::load_first(centre + i, depth - i);
      }
      result[column] = simd::sum<kLanes>(sums) + (bias ? bias[column] : 0);
    }
  });
}
