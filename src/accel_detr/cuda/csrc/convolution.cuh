// What products.cu, windows.cu and images.cu share: their argument, and the steps after a sum.
// reference/convolution.py and steps.py state the maths.
//
// Macros: ELEMENT is the type of the weights and the bias, INPUT that of x, and OUTPUT that of y and the residual.
// THREADS is the size of a block.
#pragma once

#include "packs.cuh"

constexpr int kThreads = THREADS;
constexpr int kWidth = 8;  // the neighbouring channels that a thread finishes

enum Activation { kNone, kRelu, kSilu, kGelu };

// Mirrors cuda/launching.py. Strides count elements, and every offset fits in 31 bits.
struct Convolution {
  const INPUT* x;
  const ELEMENT* weight;
  const ELEMENT* bias;     // [out_channels], or null
  const float* gain;       // likewise. It and the shift follow the activation
  const float* shift;
  const OUTPUT* residual;  // [pixels, out_channels], or null
  OUTPUT* y;               // [pixels, out_channels]
  int pixels, out_height, out_width, out_channels, y_stride, residual_stride;
  int height, width, channels, image_stride, row_stride, pixel_stride, channel_stride;
  int taps_y, taps_x, stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x, extra_y, extra_x;
  int tap_depth, weight_stride, activation, adds_last;
};

// The top left corner of the window of one of y's pixels.
struct Corner {
  int y, x, offset;

  __device__ static Corner of(const Convolution& p, unsigned pixel) {
    const unsigned row = pixel / p.out_width, image = row / p.out_height;
    const int y = int(row - image * p.out_height) * p.stride_y - p.padding_y;
    const int x = int(pixel - row * p.out_width) * p.stride_x - p.padding_x;
    return {y, x, int(image) * p.image_stride + y * p.row_stride + x * p.pixel_stride};
  }

  __device__ bool sees(const Convolution& p, int down, int right) const {
    return unsigned(y + down) < unsigned(p.height) && unsigned(x + right) < unsigned(p.width);
  }
};

// Whether kWidth channels can move in whole words, at `first` and at any multiple of `stride` from there.
template <typename T>
__device__ inline bool is_whole(const T* first, int count, int stride = 0) {
  return count >= kWidth && (reinterpret_cast<unsigned long long>(first) | stride * sizeof(T)) % 16 == 0;
}

// kWidth neighbouring channels as they lie in memory. Loading is apart from widening, so that loads can overlap.
template <typename T>
struct alignas(16) Channels {
  static constexpr int kWords = kWidth * sizeof(T) / 16;
  uint4 words[kWords];

  __device__ static Channels load_whole(const T* first) {
    Channels loaded;
#pragma unroll
    for (int i = 0; i < kWords; ++i) loaded.words[i] = reinterpret_cast<const uint4*>(first)[i];
    return loaded;
  }

  // Those past `count` are zeros.
  __device__ static Channels load_some(const T* first, int count) {
    Channels loaded;
    T items[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) items[i] = i < count ? first[i] : T{};
    memcpy(&loaded, items, sizeof(loaded));
    return loaded;
  }

  __device__ static Channels load(const T* first, int count) {
    return is_whole(first, count) ? load_whole(first) : load_some(first, count);
  }

  __device__ void widen(float (&values)[kWidth]) const {
    T items[kWidth];
    memcpy(items, words, sizeof(items));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = items[i].widen();
  }

  __device__ static void store_whole(T* first, const float (&values)[kWidth]) {
    T items[kWidth];
#pragma unroll
    for (int i = 0; i < kWidth; ++i) items[i] = T::round(values[i]);
    Channels packed;
    memcpy(&packed, items, sizeof(packed));
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<uint4*>(first)[i] = packed.words[i];
  }

  __device__ static void store_some(T* first, int count, const float (&values)[kWidth]) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (i < count) first[i] = T::round(values[i]);
    }
  }
};

// Finishes the same kWidth channels of Pixels pixels at a time, which lie Apart from each other. With several, each
// branch is taken once for all of them, and their arithmetic overlaps.
template <int Pixels, int Apart>
struct Epilogue {
  typedef float Values[Pixels][kWidth];
  struct Residuals {
    Channels<OUTPUT> of[Pixels];
  };

  const Convolution& p;
  const int channel, count;
  Channels<ELEMENT> bias = {};
  Channels<Float32> gain = {}, shift = {};

  __device__ Epilogue(const Convolution& p, int channel) : p(p), channel(channel), count(p.out_channels - channel) {
    if (count <= 0) return;
    if (p.bias) bias = bias.load(p.bias + channel, count);
    if (p.gain) gain = gain.load(reinterpret_cast<const Float32*>(p.gain) + channel, count);
    if (p.shift) shift = shift.load(reinterpret_cast<const Float32*>(p.shift) + channel, count);
  }

  __device__ Residuals residuals_from(int first_pixel) const {
    Residuals residuals = {};
    if (!p.residual || count <= 0) return residuals;
    const OUTPUT* first = p.residual + channel;
    if (is_whole(first, count, p.residual_stride)) {
      for_existing(first_pixel, [&](int i, int pixel) {
        residuals.of[i] = Channels<OUTPUT>::load_whole(first + pixel * p.residual_stride);
      });
    } else {
      for_existing(first_pixel, [&](int i, int pixel) {
        residuals.of[i] = Channels<OUTPUT>::load_some(first + pixel * p.residual_stride, count);
      });
    }
    return residuals;
  }

  __device__ void finish(int first_pixel, Values& y, const Residuals& residuals) const {
    float terms[kWidth], factors[kWidth];
    bias.widen(terms);
    update(y, [&](float value, int i) { return value + terms[i]; });
    if (p.residual && !p.adds_last) add(y, residuals);
    activate(y);
    if (p.gain) {
      gain.widen(factors);
      shift.widen(terms);
      update(y, [&](float value, int i) { return value * factors[i] + terms[i]; });
    }
    if (p.residual && p.adds_last) add(y, residuals);
    store(first_pixel, y);
  }

 private:
  template <typename Visit>
  __device__ void for_existing(int first_pixel, Visit visit) const {
#pragma unroll
    for (int i = 0; i < Pixels; ++i) {
      if (first_pixel + i * Apart < p.pixels) visit(i, first_pixel + i * Apart);
    }
  }

  // Replaces each value by change(value, its channel among the kWidth).
  template <typename Change>
  __device__ static void update(Values& y, Change change) {
#pragma unroll
    for (int pixel = 0; pixel < Pixels; ++pixel) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) y[pixel][i] = change(y[pixel][i], i);
    }
  }

  __device__ static void add(Values& y, const Residuals& residuals) {
#pragma unroll
    for (int pixel = 0; pixel < Pixels; ++pixel) {
      float terms[kWidth];
      residuals.of[pixel].widen(terms);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) y[pixel][i] += terms[i];
    }
  }

  // NaN stays NaN, or an overflow in fp16 could end as a plausible box.
  __device__ void activate(Values& y) const {
    if (p.activation == kRelu) {
      update(y, [](float x, int) { return x < 0 ? 0 : x; });
    } else if (p.activation == kSilu) {
      update(y, [](float x, int) { return __fdividef(x, 1 + __expf(-x)); });
    } else if (p.activation == kGelu) {
      update(y, [](float x, int) { return x * (0.5f + 0.5f * erff(x * 0.70710678f)); });
    }
  }

  __device__ void store(int first_pixel, const Values& y) const {
    OUTPUT* first = p.y + channel;
    if (is_whole(first, count, p.y_stride)) {
      for_existing(first_pixel, [&](int i, int pixel) {
        Channels<OUTPUT>::store_whole(first + pixel * p.y_stride, y[i]);
      });
    } else {
      for_existing(first_pixel, [&](int i, int pixel) {
        Channels<OUTPUT>::store_some(first + pixel * p.y_stride, count, y[i]);
      });
    }
  }
};
