// Products in fp32. A panel is [depth, kColumns].
#pragma once

#include "tile.h"

INLINED void multiply_add(simd::Wide& sum, simd::Wide left, simd::Wide right) {
#if defined(__FMA__) && !defined(__clang__) && !defined(ACCEL_DETR_LANES)
  // Left alone, GCC shuffles the sums between registers and reloads `right` for every row. Clang spills with this.
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  sum += left * right;
#endif
}

template <int kRows, int kVectors>
struct Float32 : Tile<kRows, kVectors> {
  static constexpr int kColumns = kVectors * simd::kLanes;

  static constexpr int64_t fetches(int64_t depth) { return depth * (kLine / 4); }

  // Meanwhile asks for fetches(depth) floats from `ahead` on: a line at a time, they hide behind the arithmetic.
  INLINED void add_product(const float* const* rows, const float* panel, int64_t depth, Ahead ahead) {
    int64_t k = 0;
    for (; k + 4 <= depth; k += 4) {
      ahead.fetch(fetches(k));
      UNROLLED for (int i = 0; i < 4; ++i) step(rows, panel, k + i);
    }
    for (; k < depth; ++k) step(rows, panel, k);
  }

  // Transposes the first kColumns of `columns` rows, each `depth` long and `stride` apart, into one panel.
  static void pack_panel(const float* source, int64_t stride, int64_t columns, int64_t depth, float* panel) {
    int64_t k = 0;
    for (; columns >= kColumns && k + kLine <= depth; k += kLine) {
      for (int i = 0; i < kColumns; ++i) Ahead(source, (kColumns + i) * stride + k).fetch();
      for (int i = 0; i < kColumns; i += 4) {
        UNROLLED for (int j = 0; j < kLine; j += 4) {
          transpose_4x4(source + i * stride + k + j, stride, panel + (k + j) * kColumns + i);
        }
      }
    }
    for (; k < depth; ++k) {
      for (int i = 0; i < kColumns; ++i) panel[k * kColumns + i] = i < columns ? source[i * stride + k] : 0.0f;
    }
  }

 private:
  INLINED void step(const float* const* rows, const float* panel, int64_t k) {
    simd::Wide right[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) right[v] = simd::load(panel + k * kColumns + v * simd::kLanes);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) multiply_add(this->sums[r][v], simd::splat(rows[r][k]), right[v]);
    }
  }

  // Compilers make shuffles of this.
  static void transpose_4x4(const float* source, int64_t stride, float* target) {
    using Four = simd::Floats<4>;
    const Four a = simd::load<4>(source), b = simd::load<4>(source + stride);
    const Four c = simd::load<4>(source + 2 * stride), d = simd::load<4>(source + 3 * stride);
    const Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    const Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    simd::store<4>(target, Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
    simd::store<4>(target + kColumns, Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
    simd::store<4>(target + 2 * kColumns, Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
    simd::store<4>(target + 3 * kColumns, Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
  }
};

using UsualFloat32 = Float32<simd::kLanes == 16 ? 12 : 6, 2>;  // AVX-512 has twice the registers
