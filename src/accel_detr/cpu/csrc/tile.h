// The heart of every dense kernel: a tile of a matrix product that stays in registers.
//
// The left matrix is read where it lies, through a pointer to each row. The right one is packed into panels of
// kColumns columns, with zeros after the last column. Each number format says how it packs and multiplies them.
#pragma once

#include "parallel.h"
#include "simd.h"

#define UNROLLED _Pragma("GCC unroll 16")
#define INLINED inline __attribute__((always_inline))

constexpr int kLine = 16;  // floats in a cache line

// Memory that will be wanted soon. It may lie outside any array, which a pointer may not.
struct Ahead {
  uintptr_t address;

  explicit Ahead(const float* base, int64_t offset = 0) : address(uintptr_t(base) + offset * sizeof(float)) {}

  // GCC drops calls of this as having no effect, unless they are inlined first.
  INLINED void fetch(int64_t offset = 0) const {
    __builtin_prefetch(reinterpret_cast<const void*>(address + offset * sizeof(float)), 0, 2);
  }
};

template <int Rows, int Vectors>
struct Tile {
  static constexpr int kRows = Rows, kVectors = Vectors, kColumns = Vectors * simd::kLanes;

  simd::Wide sums[kRows][kVectors];

  INLINED void store(float* target, int64_t stride) const {
    UNROLLED for (int r = 0; r < kRows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) simd::store(target + r * stride + v * simd::kLanes, sums[r][v]);
    }
  }
};
