// Nothing but multiply-adds, for benchmarks to measure the CPU's limit with.
#include "floats.h"

constexpr int kRows = UsualFloat32::kRows, kVectors = UsualFloat32::kVectors, kColumns = UsualFloat32::kColumns;

extern "C" void repeat_multiply_add(int64_t steps, float factor, double* flops, const Threads* threads) {
  parallel_for(*threads, threads->count, [&](int64_t) {
    simd::Wide sums[kRows][kVectors], total = {};
    const auto for_each_sum = [&](auto visit) ALWAYS_INLINE {  // unrolled, so that all of them stay in registers
      UNROLLED for (int r = 0; r < kRows; ++r) {
        UNROLLED for (int v = 0; v < kVectors; ++v) visit(sums[r][v], r * kVectors + v);
      }
    };
    for_each_sum([&](simd::Wide& sum, int index) { sum = simd::splat(factor + index); });
    for (int64_t step = 0; step < steps; ++step) {
      for_each_sum([&](simd::Wide& sum, int) { sum = sum * factor + factor; });
    }
    for_each_sum([&](simd::Wide& sum, int) { total += sum; });
    [[maybe_unused]] volatile float kept = simd::sum<simd::kLanes>(total);
  });
  *flops = 2.0 * kRows * kColumns * steps * threads->count;
}
