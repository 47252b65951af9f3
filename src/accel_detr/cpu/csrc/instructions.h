// The multiplying instructions that vector extensions cannot spell. Each one that this CPU has gives it rows of the
// table. The tests define the same names in plain C++, to run every row on any CPU.
#pragma once

#include "tile.h"

#if defined(ACCEL_DETR_INTRINSICS)

#if defined(__AVX512F__)
using Register = __m512i;
#define INTRINSIC(name) _mm512_##name
#else
using Register = __m256i;
#define INTRINSIC(name) _mm256_##name
#endif

// Left alone, GCC moves a tile's sums between registers and memory. Clang does so only with assembly.
#if defined(__clang__)
#define IN_PLACE(sum, instruction, left, right, intrinsic) sum = intrinsic
#else
#define IN_PLACE(sum, instruction, left, right, intrinsic) \
  asm(instruction " %2, %1, %0" : "+v"(sum) : "v"(left), "v"(right))
#endif

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
#define ACCEL_DETR_HAS_VNNI

// To each 32-bit lane: four unsigned bytes of `left` times four signed ones of `right`.
INLINED void add_four_products(simd::Bits& sum, simd::Bits left, simd::Bits right) {
#if defined(__AVX512F__)
  IN_PLACE(sum, "vpdpbusd", left, right,
           (simd::Bits)_mm512_dpbusd_epi32((Register)sum, (Register)left, (Register)right));
#else
  IN_PLACE(sum, "%{vex%} vpdpbusd", left, right,
           (simd::Bits)_mm256_dpbusd_avx_epi32((Register)sum, (Register)left, (Register)right));
#endif
}

#elif defined(__AVX512BW__) || !defined(__AVX512F__)
#define ACCEL_DETR_HAS_BYTE_PAIRS

// To each 16-bit lane: two unsigned bytes of `left` times two signed ones of `right`. The two products saturate
// together, and the sum wraps around.
INLINED void add_16_bit_products(simd::Bits& sum, simd::Bits left, simd::Bits right) {
#if defined(__clang__)
  sum = (simd::Bits)INTRINSIC(add_epi16)((Register)sum, INTRINSIC(maddubs_epi16)((Register)left, (Register)right));
#else
  simd::Bits products;
  asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(left), "v"(right));
#endif
}

// The sum of each pair of signed 16-bit lanes.
INLINED simd::Bits widen_pairs(simd::Bits sums) {
#if defined(__clang__)
  return (simd::Bits)INTRINSIC(madd_epi16)((Register)sums, INTRINSIC(set1_epi16)(1));
#else
  static constexpr simd::Bits kOnes = simd::Bits{} + 0x10001;  // from memory, since no register is free
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(sums), "m"(kOnes));
  return sums;
#endif
}
#endif

#if defined(__AVX512BF16__)
#define ACCEL_DETR_HAS_BF16

// To each lane: two bf16 of `left` times two of `right`.
INLINED void add_two_products(simd::Wide& sum, simd::Bits left, simd::Bits right) {
  IN_PLACE(sum, "vdpbf16ps", left, right, _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)right));
}
#endif

#endif
