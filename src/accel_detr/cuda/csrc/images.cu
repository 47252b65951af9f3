// Copies an image of any layout to pixels of four channels, with zeros for those that it lacks and on both of its sides.
// A row of a convolution's window is then one aligned run of numbers, which products.cu reads as one tap.
#include "convolution.cuh"

constexpr int kChannels = 4;

extern "C" __global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ Convolution p) {
  const int pixel = blockIdx.x * kThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if (pixel >= p.pixels) return;
  const Corner corner = Corner::of(p, pixel);
  float values[kChannels];
#pragma unroll
  for (int channel = 0; channel < kChannels; ++channel) {
    const bool exists = channel < p.channels && corner.sees(p, 0, 0);
    values[channel] = exists ? p.x[corner.offset + channel * p.channel_stride].widen() : 0;
  }
  Pack<OUTPUT, kChannels>::store(p.y + pixel * kChannels, values);
}
