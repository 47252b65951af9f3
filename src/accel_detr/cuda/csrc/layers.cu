// A sum and its layer norm, in one pass over memory. reference/norm.py states the maths.
//
// A thread takes eight neighbouring channels. Types are arguments and not macros: all threads branch alike, and one
// compilation serves every mix of them. A warp covers a row in ROUNDS turns.
#include "packs.cuh"

constexpr int kThreads = 128, kWidth = 8, kRounds = ROUNDS;
constexpr unsigned kWarp = 0xffffffffu;

#define KERNEL extern "C" __global__ void __launch_bounds__(kThreads)

enum Type { kFloat32, kBFloat16, kFloat16 };

// kWidth channels as they lie in memory. Loading is apart from widening, so that loads can overlap.
struct Loaded {
  uint4 words[2] = {};
  const int type;

  // Not through the read-only cache, which the compiler could read before the earlier kernels have ended.
  __device__ Loaded(const void* base, int type, long long offset) : type(type) {
    const uint4* first = static_cast<const uint4*>(base) + (base ? offset >> (type == kFloat32 ? 2 : 3) : 0);
    if (base) words[0] = first[0];
    if (base && type == kFloat32) words[1] = first[1];
  }

  __device__ void widen(float (&values)[kWidth]) const {
    if (type == kFloat16) return widen_from<Float16>(values);
    if (type == kBFloat16) return widen_from<BFloat16>(values);
    widen_from<Float32>(values);
  }

  template <typename T>
  __device__ void widen_from(float (&values)[kWidth]) const {
    T items[kWidth];
    memcpy(items, words, sizeof(items));
#pragma unroll
    for (int i = 0; i < kWidth; ++i) values[i] = items[i].widen();
  }
};

__device__ inline void store(void* base, int type, long long offset, const float (&values)[kWidth]) {
  if (type == kFloat16) return Pack<Float16, kWidth>::store(static_cast<Float16*>(base) + offset, values);
  if (type == kBFloat16) return Pack<BFloat16, kWidth>::store(static_cast<BFloat16*>(base) + offset, values);
  Pack<Float32, 4>::store(static_cast<Float32*>(base) + offset, {values[0], values[1], values[2], values[3]});
  Pack<Float32, 4>::store(static_cast<Float32*>(base) + offset + 4, {values[4], values[5], values[6], values[7]});
}

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

// Mirrors cuda/layers.py. Tensors are contiguous and start on 16 bytes.
struct Norm {
  const void* x;         // [rows, channels]
  const void* residual;  // as x, or null
  const void* gates;     // [rows, 2, channels] in x's type, or null
  const void* gain;      // [channels]
  const void* shift;
  void* output;
  long long rows;
  int channels, x_type, residual_type, gain_type, output_type;
  float eps, limit;
};

__device__ inline float sum_over_warp(float x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(kWarp, x, distance);
  return x;
}

__device__ inline void load_sum(const Norm& p, long long row, int channel, float (&x)[kWidth]) {
  const Loaded own(p.x, p.x_type, row * p.channels + channel);
  const Loaded other(p.residual, p.residual_type, row * p.channels + channel);
  float residual[kWidth];
  own.widen(x);
  other.widen(residual);
  if (p.gates) {
    const Loaded first(p.gates, p.x_type, 2 * row * p.channels + channel);
    const Loaded second(p.gates, p.x_type, (2 * row + 1) * p.channels + channel);
    float for_residual[kWidth], for_x[kWidth];
    first.widen(for_residual);
    second.widen(for_x);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) residual[i] *= sigmoid(for_residual[i]), x[i] *= sigmoid(for_x[i]);
  }
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    x[i] += residual[i];
    x[i] = x[i] > p.limit ? p.limit : x[i] < -p.limit ? -p.limit : x[i];
  }
}

// A warp holds one row in its registers, so the variance can be summed around the mean.
KERNEL layer_norm(const __grid_constant__ Norm p) {
  const long long row = (long long)blockIdx.x * (kThreads / 32) + threadIdx.x / 32;
  wait_for_earlier_kernels();
  if (row >= p.rows) return;
  const int first_channel = threadIdx.x % 32 * kWidth;
  float x[kRounds][kWidth], sum = 0, squares = 0;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int channel = first_channel + round * 32 * kWidth;
    if (channel >= p.channels) continue;
    load_sum(p, row, channel, x[round]);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) sum += x[round][i];
  }
  const float mean = sum_over_warp(sum) / p.channels;
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (first_channel + round * 32 * kWidth >= p.channels) continue;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) squares += (x[round][i] - mean) * (x[round][i] - mean);
  }
  const float scale = 1 / sqrtf(sum_over_warp(squares) / p.channels + p.eps);
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const int channel = first_channel + round * 32 * kWidth;
    if (channel >= p.channels) continue;
    const Loaded gains(p.gain, p.gain_type, channel), shifts(p.shift, p.gain_type, channel);
    float gain[kWidth], y[kWidth];
    gains.widen(gain);
    shifts.widen(y);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) y[i] += (x[round][i] - mean) * scale * gain[i];
    store(p.output, p.output_type, row * p.channels + channel, y);
  }
}
