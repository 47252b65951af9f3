// csrc/instructions.h in plain C++, as Intel's manual defines each instruction, so that every row runs on any CPU.
// It is included before the sources, with ACCEL_DETR_LANES and any of the ACCEL_DETR_HAS_ names defined.
#pragma once

#include "simd.h"

namespace emulated {

using simd::Bits;
using simd::Integers;

inline Integers product(Bits left, Bits right, int byte) {
  return (Integers)(left >> 8 * byte & 0xffu) * ((Integers)(right << (24 - 8 * byte)) >> 24);
}

inline Bits saturated_pair(Bits left, Bits right, int first) {
  Integers sum = product(left, right, first) + product(left, right, first + 1);
  sum = sum > 32767 ? Integers{} + 32767 : sum;
  return (Bits)(sum < -32768 ? Integers{} - 32768 : sum);
}

}  // namespace emulated

inline void add_four_products(simd::Bits& sum, simd::Bits left, simd::Bits right) {
  for (int byte = 0; byte < 4; ++byte) sum += (simd::Bits)emulated::product(left, right, byte);
}

inline void add_16_bit_products(simd::Bits& sum, simd::Bits left, simd::Bits right) {
  const simd::Bits low = sum + emulated::saturated_pair(left, right, 0);
  sum = (low & 0xffffu) | ((sum >> 16) + emulated::saturated_pair(left, right, 2)) << 16;
}

inline simd::Bits widen_pairs(simd::Bits sums) {
  return (simd::Bits)(((emulated::Integers)(sums << 16) >> 16) + ((emulated::Integers)sums >> 16));
}

inline void add_two_products(simd::Wide& sum, simd::Bits left, simd::Bits right) {
  sum += (simd::Wide)(left & 0xffff0000u) * (simd::Wide)(right & 0xffff0000u);
  sum += (simd::Wide)(left << 16) * (simd::Wide)(right << 16);
}
