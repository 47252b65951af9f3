// The median token of a sequence, and what a linear layer makes of it.
#include <limits>

#include "parallel.h"
#include "problems.h"
#include "tile.h"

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

// The tokens' median goes to `centre` [depth], and `weights * centre + bias` to `result` [columns].
struct Centring {
  int64_t tokens, depth, columns;
  Numbers input;
  const float *weights, *bias;  // [columns, depth], and [columns] or null
  float *centre, *result;
};

extern "C" void centre_tokens(const Centring* problem, char*, const Threads* threads) {
  const Centring& p = *problem;
  p.input.typed([&](const auto* first) {
    parallel_for_ranges(*threads, divide_up(p.depth, kLanes), kSamples * kSamples, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * kLanes; i < end * kLanes; i += kLanes) {
        const Wide middle = median(first + i, p.tokens / kSamples * p.input.pitch, p.depth - i);
        simd::store_first(p.centre + i, middle, p.depth - i);
      }
    });
  });
  parallel_for_ranges(*threads, p.columns, p.depth, [&](int64_t begin, int64_t end) {
    for (int64_t column = begin; column < end; ++column) {
      const float* weights = p.weights + column * p.depth;
      Wide sums = {};
      for (int64_t i = 0; i < p.depth; i += kLanes) {
        Ahead(weights, i).fetch(kPageBytes);
        sums += simd::load_first(weights + i, p.depth - i) * simd::load_first(p.centre + i, p.depth - i);
      }
      p.result[column] = simd::sum<kLanes>(sums) + (p.bias ? p.bias[column] : 0);
    }
  });
}
