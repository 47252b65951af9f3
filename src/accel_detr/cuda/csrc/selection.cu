// The largest scores of each row, in order. A warp counts the scores that come before its own, which is that one's rank.
// Most warps soon find more than are wanted, and leave.
#include <intrinsics.cuh>

constexpr int kThreads = 256, kLoadsInFlight = 16;

// Mirrors cuda/selection.py.
struct Selection {
  const float* scores;  // [rows, length]
  float* values;        // [rows, count]
  long long* indices;
  int rows, length, count;
};

// As in torch, NaN comes first. Of equal scores, the earlier one does.
__device__ inline bool comes_before(float score, int index, float own, int own_index) {
  const bool is_equal = score == own || (score != score && own != own);
  return is_equal ? index < own_index : own == own && !(score < own);
}

extern "C" __global__ void __launch_bounds__(kThreads) select_largest(const __grid_constant__ Selection p) {
  const int place = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = place / p.length, own_index = place % p.length;
  wait_for_earlier_kernels();
  if (row >= p.rows) return;
  const float* scores = p.scores + row * p.length;
  const float own = scores[own_index];
  int rank = 0;
  for (int first = lane; first - lane < p.length && rank < p.count; first += 32 * kLoadsInFlight) {
    int found = 0;
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int index = first + 32 * i < p.length ? first + 32 * i : own_index;
      found += comes_before(scores[index], index, own, own_index);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) found += __shfl_xor_sync(0xffffffffu, found, distance);
    rank += found;
  }
  if (lane || rank >= p.count) return;
  p.values[row * p.count + rank] = own;
  p.indices[row * p.count + rank] = own_index;
}
