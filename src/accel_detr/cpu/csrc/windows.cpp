// Layers in which each channel reads only its own window of pixels: pooling, and depthwise convolutions.
#include <limits>
#include <utility>

#include "problems.h"
#include "tile.h"

namespace {

using simd::kLanes;
using simd::Wide;

// The taps of one output pixel that fall on the image.
struct Window {
  int64_t corner;  // the pixel of the first tap, which may itself lie outside
  int64_t first_y, end_y, first_x, end_x;

  Window(const Convolution& c, int64_t image, int64_t y, int64_t x) {
    const int64_t top = y * c.stride_y - c.pad_y, left = x * c.stride_x - c.pad_x;
    corner = (image * c.height + top) * c.width + left;
    first_y = std::max<int64_t>(0, -top), end_y = std::min(c.taps_y, c.height - top);
    first_x = std::max<int64_t>(0, -left), end_x = std::min(c.taps_x, c.width - left);
  }

  int64_t size() const { return std::max<int64_t>(0, end_y - first_y) * std::max<int64_t>(0, end_x - first_x); }

  // Calls visit(tap, pixel), row by row.
  template <typename Visit>
  INLINED void for_each_tap(const Convolution& c, const Visit& visit) const {
    for (int64_t i = first_y; i < end_y; ++i) {
      for (int64_t j = first_x; j < end_x; ++j) visit(i * c.taps_x + j, corner + i * c.width + j);
    }
  }
};

// A square window that lies on the image with all of its taps, whose loops can be unrolled.
template <int kSide>
struct WholeWindow {
  int64_t corner;

  static constexpr int64_t size() { return kSide * kSide; }

  template <typename Visit>
  INLINED void for_each_tap(const Convolution& c, const Visit& visit) const {
    UNROLLED for (int i = 0; i < kSide; ++i) {
      UNROLLED for (int j = 0; j < kSide; ++j) visit(i * kSide + j, corner + i * c.width + j);
    }
  }
};

template <int... kSides>
using Sides = std::integer_sequence<int, kSides...>;

// Calls visit(problem, window, output pixel). Windows of one of these sides come as `WholeWindow` where they are whole.
template <typename Visit, int... kSides>
void for_each_window(const Convolution& c, const Threads& threads, const Visit& visit, Sides<kSides...> = {}) {
  const int64_t numbers = c.out_width * c.channels * c.taps_y * c.taps_x;
  parallel_for_ranges(threads, c.batch * c.out_height, numbers, [&](int64_t begin, int64_t end) {
    const Convolution own = c;  // stores cannot change a copy, so its fields stay in registers
    for (int64_t row = begin; row < end; ++row) {
      const int64_t image = row / own.out_height, y = row % own.out_height;
      for (int64_t x = 0; x < own.out_width; ++x) {
        const Window window(own, image, y, x);
        [[maybe_unused]] const auto visit_while_whole = [&](auto whole, int64_t side) ALWAYS_INLINE {
          if (own.taps_y != side || own.taps_x != side || window.size() < whole.size()) return false;
          const int64_t last = std::min(own.out_width - 1, (own.width + own.pad_x - side) / own.stride_x);
          for (; x <= last; ++x, whole.corner += own.stride_x) visit(own, whole, row * own.out_width + x);
          x = last;
          return true;
        };
        if (!(visit_while_whole(WholeWindow<kSides>{window.corner}, kSides) || ...)) {
          visit(own, window, row * own.out_width + x);
        }
      }
    }
  });
}

template <typename Visit>
void with_types(const Convolution& c, const Visit& visit) {
  c.input.typed([&](const auto* input) { c.output.typed([&](auto* output) { visit(input, output); }); });
}

// Several vectors of channels at once, so that the multiply-adds do not wait for each other.
template <int kVectors, typename T, typename Finish>
INLINED void convolve_channels(const Convolution& c, const T* input, const Window& window, int64_t pixel,
                               int64_t channel, int64_t count, const Finish& finish) {
  const float* weights = reinterpret_cast<const float*>(c.weights) + channel;
  Wide sums[kVectors];
  UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] = simd::load_first(c.bias + channel + v * kLanes, count);
  window.for_each_tap(c, [&](int64_t tap, int64_t source) ALWAYS_INLINE {
    const T* numbers = input + source * c.input.pitch + channel;
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Wide weight = simd::load_first(weights + tap * c.channels + v * kLanes, count);
      sums[v] += weight * simd::load_first(numbers + v * kLanes, count);
    }
  });
  UNROLLED for (int v = 0; v < kVectors; ++v) finish(sums[v], pixel, channel + v * kLanes, count);
}

}  // namespace

// The weights are [taps, channels] in fp32, and there is a bias. There is no dilation.
extern "C" void convolve_depthwise(const Convolution* problem, char*, const Threads* threads) {
  problem->input.typed([&](const auto* input) {
    with_epilogue(*problem, [&](const auto finish) {
      for_each_window(*problem, *threads, [=](const Convolution& c, const Window& window, int64_t pixel) {
        int64_t i = 0;
        for (; i + 8 * kLanes <= c.channels; i += 8 * kLanes) {
          convolve_channels<8>(c, input, window, pixel, i, kLanes, finish);
        }
        for (; i + 2 * kLanes <= c.channels; i += 2 * kLanes) {
          convolve_channels<2>(c, input, window, pixel, i, kLanes, finish);
        }
        for (; i < c.channels; i += kLanes) convolve_channels<1>(c, input, window, pixel, i, c.channels - i, finish);
      });
    });
  });
}

// Padding is left out, unless `shift` is finite: it then holds that value. NaN stays NaN.
extern "C" void max_pool(const Convolution* problem, char*, const Threads* threads) {
  with_types(*problem, [&](const auto* input, auto* output) {
    for_each_window(*problem, *threads, [=](const Convolution& c, const auto& window, int64_t pixel) ALWAYS_INLINE {
      const bool is_padded = window.size() < c.taps_y * c.taps_x;
      const Wide least = simd::splat(is_padded ? c.shift : -std::numeric_limits<float>::infinity());
      const auto pool = [&](int64_t channel, int64_t count) ALWAYS_INLINE {
        Wide peak = least;
        simd::Bits is_nan = {};  // all bits set, which is a NaN too
        window.for_each_tap(c, [&](int64_t, int64_t source) ALWAYS_INLINE {
          const Wide value = simd::load_first(input + source * c.input.pitch + channel, count);
          peak = simd::at_least(peak, value);
          is_nan |= (simd::Bits)(value != value);
        });
        simd::store_first(output + pixel * c.output.pitch + channel, (Wide)((simd::Bits)peak | is_nan), count);
      };
      int64_t i = 0;
      for (; i + kLanes <= c.channels; i += kLanes) pool(i, kLanes);
      if (i < c.channels) pool(i, c.channels - i);
    }, Sides<2, 3>());
  });
}

// Of the taps that fall on the image, summed in torch's order.
extern "C" void average_pool(const Convolution* problem, char*, const Threads* threads) {
  with_types(*problem, [&](const auto* input, auto* output) {
    for_each_window(*problem, *threads, [=](const Convolution& c, const Window& window, int64_t pixel) ALWAYS_INLINE {
      const float size = window.size();
      for (int64_t i = 0; i < c.channels; i += kLanes) {
        Wide sum = {};
        window.for_each_tap(c, [&](int64_t, int64_t source) ALWAYS_INLINE {
          sum += simd::load_first(input + source * c.input.pitch + i, c.channels - i);
        });
        simd::store_first(output + pixel * c.output.pitch + i, sum / size, c.channels - i);
      }
    });
  });
}
