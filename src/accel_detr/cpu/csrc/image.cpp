// Lays an image of few channels out for its first convolution, which reads a whole row of its kernel as one tap.
#include "parallel.h"
#include "problems.h"

// The input is [B,C,H,W] in fp32, with any strides. The output is [B,H,left + W + right,C], with zeros at both sides.
struct Image {
  int64_t batch, channels, height, width, left, right;
  int64_t image_stride, channel_stride, row_stride, pixel_stride;
  const float* input;
  Numbers output;
};

template <typename T>
static void interleave_row(const Image& p, const float* source, T* target) {
  constexpr int64_t kPixels = 128, kMostChannels = 8;  // mirrored in cpu/convolution.py
  const int64_t channels = p.channels, across = p.channel_stride;
  std::memset(target, 0, p.left * channels * sizeof(T));
  target += p.left * channels;
  for (int64_t first = 0; first < p.width; first += kPixels) {
    const int64_t count = std::min(kPixels, p.width - first);
    const float* pixels = source + first * p.pixel_stride;
    alignas(64) float room[kPixels * kMostChannels];
    if (channels == 3 && p.pixel_stride == 1) {  // compilers vectorise this
      for (int64_t x = 0; x < count; ++x) {
        room[3 * x] = pixels[x], room[3 * x + 1] = pixels[across + x], room[3 * x + 2] = pixels[2 * across + x];
      }
      pixels = room;
    } else if (across != 1 || p.pixel_stride != channels) {
      for (int64_t x = 0; x < count; ++x) {
        for (int64_t c = 0; c < channels; ++c) room[x * channels + c] = pixels[x * p.pixel_stride + c * across];
      }
      pixels = room;
    }
    for (int64_t i = 0, left = count * channels; left > 0; i += simd::kLanes, left -= simd::kLanes) {
      simd::store_first(target + i, simd::load_first(pixels + i, left), left);
    }
    target += count * channels;
  }
  std::memset(target, 0, p.right * channels * sizeof(T));
}

extern "C" void interleave_image(const Image* problem, char*, const Threads* threads) {
  const Image& p = *problem;
  const int64_t row_size = (p.left + p.width + p.right) * p.channels;
  p.output.typed([&](auto* output) {
    parallel_for_ranges(*threads, p.batch * p.height, row_size, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const float* source = p.input + row / p.height * p.image_stride + row % p.height * p.row_stride;
        interleave_row(p, source, output + row * row_size);
      }
    });
  });
}
