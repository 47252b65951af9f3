// Max pooling. torch's also writes out where each maximum was, which is twice as many bytes as the result.
#include <limits>

#include "parallel.h"
#include "problems.h"

using simd::kLanes;
using simd::Wide;

template <typename T>
static void pool(const Convolution& c, const T* input, T* output, const Threads& threads) {
  parallel_for(threads, c.batch * c.out_height, [=](int64_t row) {
    const int64_t image = row / c.out_height, top = row % c.out_height * c.stride_y - c.pad_y;
    for (int64_t x = 0; x < c.out_width; ++x) {
      const int64_t left = x * c.stride_x - c.pad_x;
      for (int64_t channel = 0; channel < c.channels; channel += kLanes) {
        Wide peak = simd::splat(-std::numeric_limits<float>::infinity());
        simd::Words<kLanes> is_nan = {};  // all bits set, which is a NaN too
        for (int64_t i = std::max<int64_t>(top, 0); i < std::min(top + c.taps_y, c.height); ++i) {
          for (int64_t j = std::max<int64_t>(left, 0); j < std::min(left + c.taps_x, c.width); ++j) {
            const Wide value = simd::load(input + ((image * c.height + i) * c.width + j) * c.channels + channel);
            peak = simd::at_least(peak, value);
            is_nan |= (simd::Words<kLanes>)(value != value);
          }
        }
        const Wide result = (Wide)((simd::Words<kLanes>)peak | is_nan);
        simd::store(output + (row * c.out_width + x) * c.channels + channel, result);
      }
    }
  });
}

// Reads the window of `c`, and its input and output, which have one type. The channels are a multiple of kLanes.
extern "C" void max_pool(const Convolution* c, const Threads* threads) {
  c->input.typed([&](auto* input) { pool(*c, input, static_cast<decltype(input)>(c->output.data), *threads); });
}
