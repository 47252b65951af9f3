// After a ReLU, many channels are zero in all of a tile's pixels. Their products need not be made.
#pragma once

#include "simd.h"

// The words of a product's depth that count. Without a list, all of them do.
struct Needed {
  const uint32_t* words = nullptr;
  int64_t count = 0;
};

// Lists the words that are not zero in every row. `list` has room for a vector more than `words`.
template <int kRows>
Needed find_needed(const char* const* rows, int64_t words, uint32_t* list) {
  using simd::kLanes;
  int64_t count = 0, word = 0;
  for (; word + kLanes <= words; word += kLanes) {
    simd::Bits any = {};
    for (int r = 0; r < kRows; ++r) any |= simd::read<simd::Bits>(rows[r] + 4 * word);
#if defined(ACCEL_DETR_INTRINSICS) && defined(__AVX512F__)
    const simd::Bits indices = simd::Bits{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + uint32_t(word);
    const __mmask16 mask = _mm512_test_epi32_mask((__m512i)any, (__m512i)any);
    _mm512_storeu_si512(list + count, _mm512_maskz_compress_epi32(mask, (__m512i)indices));
    count += __builtin_popcount(mask);
#else
    const simd::Integers flags = any != 0;
    for (int i = 0; i < kLanes; ++i) list[count] = word + i, count -= flags[i];
#endif
  }
  for (; word < words; ++word) list[count++] = word;
  return {list, count};
}
