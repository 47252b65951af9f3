// Steps in which each channel keeps to itself: a depthwise convolution, a maximum or a mean over a square of SIDE pixels,
// and then the epilogue. The mean of one pixel is the epilogue alone, which follows cuDNN's convolutions.
//
// REDUCTION says which. The weights are [SIDE, SIDE, channels]. x's channels are neighbours. With a SIDE of 1, y may be x.
#include "convolution.cuh"

enum Reduction { kWeighted, kMaximum, kMean };

extern "C" __global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ Convolution p) {
  const unsigned groups = (p.channels + kWidth - 1) / kWidth, index = blockIdx.x * kThreads + threadIdx.x;
  const int pixel = index / groups, channel = index % groups * kWidth, count = p.channels - channel;
  wait_for_earlier_kernels();
  if (pixel >= p.pixels) return;
  const Corner corner = Corner::of(p, pixel);
  const Epilogue<1, 1> epilogue(p, channel);
  const auto residuals = epilogue.residuals_from(pixel);

  float results[1][kWidth];
  float (&y)[kWidth] = results[0];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) y[i] = REDUCTION == kMaximum ? __uint_as_float(0xff800000u) : 0;  // minus infinity
#pragma unroll 1
  for (int down = 0; down < SIDE; ++down) {
    Channels<INPUT> inputs[SIDE] = {};
    Channels<ELEMENT> weights[SIDE] = {};
#pragma unroll
    for (int right = 0; right < SIDE; ++right) {
      const int offset = corner.offset + down * p.row_stride + right * p.pixel_stride + channel;
      if (corner.sees(p, down, right)) inputs[right] = Channels<INPUT>::load(p.x + offset, count);
      if (REDUCTION == kWeighted) {
        weights[right] = Channels<ELEMENT>::load(p.weight + (down * SIDE + right) * p.channels + channel, count);
      }
    }
#pragma unroll
    for (int right = 0; right < SIDE; ++right) {
      float x[kWidth], weight[kWidth];
      inputs[right].widen(x);
      weights[right].widen(weight);
      // The extra zeros count for a maximum, and the ordinary padding does not.
      const bool counts = unsigned(corner.y + down) < unsigned(p.height + p.extra_y) &&
                          unsigned(corner.x + right) < unsigned(p.width + p.extra_x);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (REDUCTION != kMaximum) {
          y[i] += x[i] * (REDUCTION == kMean ? 1.0f / (SIDE * SIDE) : weight[i]);
        } else if (counts && (x[i] > y[i] || x[i] != x[i])) {
          y[i] = x[i];
        }
      }
    }
  }
  epilogue.finish(pixel, results, residuals);
}
