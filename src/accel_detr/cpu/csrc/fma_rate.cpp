// Nothing but multiply-adds, for benchmarks to measure the CPU's limit with.
#include "floats.h"

constexpr int kRows = UsualFloat32::kRows, kVectors = UsualFloat32::kVectors, kColumns = UsualFloat32::kColumns;

extern "C" void repeat_multiply_add(int64_t steps, float factor, double* flops, const Threads* threads) {
  parallel_for(*threads, threads->count, [&](int64_t) {
    simd::Wide sums[kRows * kVectors];
    UNROLLED for (int i = 0; i < kRows * kVectors; ++i) sums[i] = simd::splat(factor + i);
    for (int64_t step = 0; step < steps; ++step) {
      UNROLLED for (simd::Wide& sum : sums) sum = sum * factor + factor;
    }
    simd::Wide total = {};
    UNROLLED for (const simd::Wide& sum : sums) total += sum;
    [[maybe_unused]] volatile float kept = simd::sum<simd::kLanes>(total);
  });
  *flops = 2.0 * kRows * kColumns * steps * threads->count;
}
