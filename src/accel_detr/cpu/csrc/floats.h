// Products of fp32 or of bf16 numbers, summed in fp32. In bf16, a depth must be even.
#pragma once

#include <type_traits>

#include "instructions.h"

INLINED void add_one_product(simd::Wide& sum, simd::Bits left, simd::Bits right) {
#if defined(__FMA__) && defined(ACCEL_DETR_INTRINSICS)
  IN_PLACE(sum, "vfmadd231ps", left, right, sum + (simd::Wide)left * (simd::Wide)right);
#else
  sum += (simd::Wide)left * (simd::Wide)right;
#endif
}

template <typename T, int kRows, int kVectors, void (*multiply_add)(simd::Wide&, simd::Bits, simd::Bits)>
struct Floating : Tile<kRows, kVectors> {
  using Number = T;
  static constexpr bool kPacksInput = false;
  static constexpr int kColumns = kVectors * simd::kLanes, kPerWord = 4 / sizeof(T), kInputBits = 8 * sizeof(T);

  static constexpr int64_t panel_bytes(int64_t depth) { return divide_up(depth, kPerWord) * 4 * kColumns; }
  static constexpr int64_t fetched_bytes(int64_t depth) { return 16 * (depth / kPerWord); }
  static constexpr int64_t skippable_words(int64_t depth) { return depth / kPerWord; }

  INLINED void add_product(const char* const* rows, const char* panel, int64_t depth, Ahead ahead, Needed needed = {}) {
    const auto add = [](auto& sum, auto left, auto right) ALWAYS_INLINE { multiply_add(sum, left, right); };
    if (needed.words) return this->template some_steps<16>(this->sums, rows, panel, needed, ahead, add);
    this->steps(this->sums, rows, panel, divide_up(depth, kPerWord), ahead, add);
  }

  // Transposes the first kColumns of `columns` rows, each `depth` long and `stride` apart, into one panel.
  static void pack_panel(const T* source, int64_t stride, int64_t columns, int64_t depth, char* panel) {
    const int64_t words = depth / kPerWord;
    const auto word_at = [=](int64_t column, int64_t word) { return source + column * stride + word * kPerWord; };
    int64_t k = 0;
    for (; columns >= kColumns && k + kLine <= words; k += kLine) {
      for (int i = 0; i < kColumns; ++i) Ahead(word_at(i, k), kColumns * stride).fetch();
      for (int i = 0; i < kColumns; i += 4) {
        UNROLLED for (int j = 0; j < kLine; j += 4) {
          const char* corner = reinterpret_cast<const char*>(word_at(i, k + j));
          simd::transpose_4x4(corner, stride * sizeof(T), panel + 4 * ((k + j) * kColumns + i), 4 * kColumns);
        }
      }
    }
    for (; k < words; ++k) {
      for (int i = 0; i < kColumns; ++i) {
        const uint32_t word = i < columns ? simd::read<uint32_t>(word_at(i, k)) : 0;
        std::memcpy(panel + 4 * (k * kColumns + i), &word, 4);
      }
    }
  }

  // The same panel from a matrix that lies the other way: `depth` rows, each `columns` long. The depth may be odd.
  static void pack_panel_by_rows(const T* source, int64_t stride, int64_t columns, int64_t depth, char* panel) {
    for (int64_t k = 0; k < depth; k += kPerWord) {
      UNROLLED for (int64_t i = 0; i < kColumns; i += simd::kLanes, panel += sizeof(simd::Bits)) {
        const auto row = [&](int64_t index) {
          return index < depth && i < columns ? (simd::Bits)simd::load_first(source + index * stride + i, columns - i)
                                              : simd::Bits{};
        };
        const simd::Bits words = kPerWord == 1 ? row(k) : row(k) >> 16 | row(k + 1);
        std::memcpy(panel, &words, sizeof(words));
      }
    }
  }
};

template <int kRows, int kVectors>
using Float32 = Floating<float, kRows, kVectors, add_one_product>;
using UsualFloat32 = Float32<simd::kLanes == 16 ? 12 : 6, 2>;  // AVX-512 has twice the registers

#if defined(ACCEL_DETR_HAS_BF16)
template <int kRows, int kVectors>
using BFloat16 = Floating<simd::BFloat16, kRows, kVectors, add_two_products>;
#endif
