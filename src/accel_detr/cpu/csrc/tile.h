// The heart of every dense kernel: a tile of a matrix product that stays in registers.
//
// The left matrix is read where it lies, through a pointer to each row. The right one is packed into panels of
// kColumns columns, [panels, depth, kColumns], with zeros after the last column.
#pragma once

#include "parallel.h"
#include "simd.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINED inline __attribute__((always_inline))

constexpr int kVectors = 2;
constexpr int kColumns = kVectors * simd::kLanes;
constexpr int kRows = simd::kLanes == 16 ? 12 : 6;  // AVX-512 has twice the registers
constexpr int kLine = 16;                           // floats in a cache line

// Memory that will be wanted soon. It may lie outside any array, which a pointer may not.
struct Ahead {
  uintptr_t address;

  explicit Ahead(const float* base, int64_t offset = 0) : address(uintptr_t(base) + offset * sizeof(float)) {}

  // GCC drops calls of this as having no effect, unless they are inlined first.
  INLINED void fetch(int64_t offset = 0) const {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset * sizeof(float)), 0, 2);
  }
};

// [columns, depth] -> panels.
extern "C" void pack_panels(const float* matrix, int64_t columns, int64_t depth, float* panels, const Threads* threads);

// Transposes the first kColumns of `columns` rows, each `depth` long and `stride` apart, into one panel.
void pack_panel(const float* source, int64_t stride, int64_t columns, int64_t depth, float* panel);

INLINED void multiply_add(simd::Wide& sum, simd::Wide left, simd::Wide right) {
#if defined(__FMA__) && !defined(__clang__) && !defined(ACCEL_DETR_LANES)
  // Left alone, GCC shuffles the sums between registers and reloads `right` for every row. Clang spills with this.
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right));
#else
  sum += left * right;
#endif
}

struct Tile {
  simd::Wide sums[kRows][kVectors];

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

  INLINED void step(const float* const* rows, const float* panel, int64_t k) {
    simd::Wide right[kVectors];
    UNROLLED for (int v = 0; v < kVectors; ++v) right[v] = simd::load(panel + k * kColumns + v * simd::kLanes);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) multiply_add(sums[r][v], simd::splat(rows[r][k]), right[v]);
    }
  }

  INLINED void store(float* target, int64_t stride) const {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) simd::store(target + r * stride + v * simd::kLanes, sums[r][v]);
    }
  }
};
