// Products of 8-bit integers, with scales that are found while packing and so need no calibration.
//
// A row (a token, a pixel or a line of pixels) becomes `low + step * q`, with q from 0 to kLevels. A column of weights
// becomes `scale * w`, with w from -127 to 127. Their product is `scale * (step * sum(q w) + low * sum(w))`, and
// sum(q w) is exact.
#pragma once

#include <cmath>
#include <type_traits>

#include "instructions.h"

constexpr int kBlock = 32, kBlockWords = kBlock / 4;  // depths are padded to whole blocks

#if defined(ACCEL_DETR_HAS_VNNI)
struct Vnni {
  static constexpr int kLevels = 255;
  static constexpr bool kSumsRuns = false;

  template <typename Tile, typename Totals>
  static INLINED void multiply(Totals& totals, const char* const* rows, const char* panel, int64_t words, Ahead ahead,
                               Needed needed) {
    const auto add = [](auto& sum, auto left, auto right) ALWAYS_INLINE { add_four_products(sum, left, right); };
    if (needed.words) return Tile::template some_steps<32>(totals, rows, panel, needed, ahead, add);
    for (int64_t word = 0; word < words; word += 2) {
      ahead.fetch(32 * word);
      UNROLLED for (int i = 0; i < 2; ++i) Tile::step(totals, rows, panel, word + i, add);
    }
  }
};
#endif

#if defined(ACCEL_DETR_HAS_BYTE_PAIRS)
// Without VNNI, widening each product to 32 bits would cost as much as making it. So a 16-bit lane sums a run of 16
// products, half of a block, before it is widened. The sum fits, whatever the input: activations have 7 bits, each
// column's scale keeps the weights of every run to an absolute sum of 65535 / 127, and an offset puts
// the middle of its range at zero. On the way it may wrap around, which does no harm.
struct BytePairs {
  static constexpr int kLevels = 127;
  static constexpr bool kSumsRuns = true;

  template <typename Tile, typename Totals>
  static INLINED void multiply(Totals& totals, const char* const* rows, const char* panel, int64_t words, Ahead ahead,
                               Needed) {
    const char* offsets = panel + 4 * words * Tile::kColumns;
    for (int64_t word = 0; word < words; word += kBlockWords, offsets += 4 * Tile::kColumns) {
      Totals runs;
      UNROLLED for (int v = 0; v < Tile::kVectors; ++v) {
        const auto offset = simd::read<simd::Bits>(offsets + 4 * v * simd::kLanes);
        UNROLLED for (int r = 0; r < Tile::kRows; ++r) runs[r][v] = offset;
      }
      UNROLLED for (int i = 0; i < kBlockWords; ++i) {
        if (i % 2 == 0) ahead.fetch(32 * (word + i));
        Tile::step(runs, rows, panel, word + i, [](simd::Bits& run, simd::Bits left, simd::Bits right) ALWAYS_INLINE {
          add_16_bit_products(run, left, right);
        });
      }
      UNROLLED for (int r = 0; r < Tile::kRows; ++r) {
        UNROLLED for (int v = 0; v < Tile::kVectors; ++v) totals[r][v] += widen_pairs(runs[r][v]);
      }
      asm("" : "+m"(totals));  // the registers belong to the runs
    }
  }
};
#endif

// A panel has three numbers for each column: its scale, its sum(w), and what takes its runs' offsets out again. Then
// come the words, and any offsets. A row is its bytes, and its `step` and `low` usually follow them.
template <typename Instructions, int kRows, int kVectors>
struct Int8 : Tile<kRows, kVectors> {
  using Number = float;
  static constexpr bool kPacksInput = true;
  static constexpr int kInputBits = Instructions::kLevels == 255 ? 8 : 7;
  static constexpr int kLanes = simd::kLanes, kColumns = kVectors * kLanes, kHeader = 3 * kColumns * sizeof(float);

  static constexpr int64_t padded(int64_t depth) { return divide_up(depth, kBlock) * kBlock; }
  static constexpr int64_t panel_bytes(int64_t depth) {
    return kHeader + (padded(depth) + Instructions::kSumsRuns * padded(depth) / kBlockWords) * kColumns;
  }
  static constexpr int64_t row_bytes(int64_t depth) { return padded(depth) + 2 * sizeof(float); }
  static constexpr int64_t fetched_bytes(int64_t depth) { return 8 * padded(depth); }
  static constexpr int64_t skippable_words(int64_t depth) { return Instructions::kSumsRuns ? 0 : padded(depth) / 4; }

  INLINED void add_product(const char* const* rows, const char* panel, int64_t depth, Ahead ahead) {
    const auto scales = [&](int r) ALWAYS_INLINE { return rows[r] + padded(depth); };
    set_product(rows, scales, panel, depth, ahead, {}, reinterpret_cast<float*>(this->sums), kColumns);
  }

  // The product plus the matrix at `start`.
  template <typename Scales>
  INLINED void set_product(const char* const* rows, Scales scales, const char* panel, int64_t depth, Ahead ahead,
                           Needed needed, const float* start, int64_t stride) {
    const int64_t bytes = padded(depth);
    const float* header = reinterpret_cast<const float*>(panel);
    simd::Bits totals[kRows][kVectors] = {};
    if constexpr (Instructions::kSumsRuns) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const auto correction = simd::read<simd::Bits>(header + 2 * kColumns + v * kLanes);
        UNROLLED for (int r = 0; r < kRows; ++r) totals[r][v] = correction;
      }
    }
    Instructions::template multiply<Int8>(totals, rows, panel + kHeader, bytes / 4, ahead, needed);
    const auto scale = [&](auto has_lows) ALWAYS_INLINE {
      UNROLLED for (int r = 0; r < kRows; ++r) {
        const float step = simd::read<float>(scales(r)), low = simd::read<float>(scales(r) + 4);
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const simd::Wide before = simd::load(start + r * stride + v * kLanes);
          this->sums[r][v] = scaled_back<decltype(has_lows)::value>(before, totals[r][v], step, low, header + v * kLanes);
        }
      }
    };
    uint32_t lows = 0;  // after a ReLU there are none
    UNROLLED for (int r = 0; r < kRows; ++r) lows |= simd::read<uint32_t>(scales(r) + 4);
    lows << 1 ? scale(std::true_type{}) : scale(std::false_type{});
  }

  // `start` plus what one row's integer sums stand for. `header` is that of their first column.
  template <bool kHasLow>
  static INLINED simd::Wide scaled_back(simd::Wide start, simd::Bits total, float step, float low, const float* header) {
    simd::Wide product = step * __builtin_convertvector((simd::Integers)total, simd::Wide);
#if defined(ACCEL_DETR_INTRINSICS)
    if constexpr (kHasLow) asm("" : "+v"(product));  // or each driver's compiler could fuse another product into the sum
#endif
    if constexpr (kHasLow) product += low * simd::load(header + kColumns);
    return start + product * simd::load(header);
  }

  // The weights are finite.
  static void pack_panel(const float* source, int64_t stride, int64_t columns, int64_t depth, char* panel) {
    std::memset(panel, 0, panel_bytes(depth));
    for (int64_t column = 0; column < std::min<int64_t>(columns, kColumns); ++column) {
      pack_column(source + column * stride, depth, panel + 4 * column);
    }
  }

  // Of `(source - centre) * gains`, for `count` pixels that share their scales. Returns the byte that stands for zero.
  // A NaN or an infinity makes all of the row's products NaN.
  template <bool kIsCentred, typename T>
  static INLINED char pack_row(const T* source, int64_t count, int64_t pitch, const float* centre, const float* gains,
                               int64_t depth, char* row, char* row_scales) {
    using simd::Wide;
    constexpr int kParts = kBlock / kLanes;
    const auto for_each_block = [&](auto visit) ALWAYS_INLINE {
      for (int64_t index = 0; index < count; ++index) {
        const T* pixel = source + index * pitch;
        const int64_t start = index * depth;
        const auto scaled = [&](auto load) ALWAYS_INLINE {
          return (kIsCentred ? load(pixel) - load(centre) : load(pixel)) * load(gains);
        };
        Wide x[kParts];
        int64_t at = 0;
        for (; at + kBlock <= depth; at += kBlock) {
          UNROLLED for (int i = 0; i < kParts; ++i) {
            x[i] = scaled([&](auto* numbers) ALWAYS_INLINE { return simd::load(numbers + at + i * kLanes); });
          }
          visit(start + at, x);
        }
        if (at == depth) continue;
        UNROLLED for (int i = 0; i < kParts; ++i) {
          const int64_t from = std::min(at + i * kLanes, depth);
          x[i] = scaled([&](auto* numbers) ALWAYS_INLINE { return simd::load_first(numbers + from, depth - from); });
        }
        visit(start + at, x);
      }
    };

    // As integers, the bits of positive floats are in order, and those of negative ones too, with NaN beyond infinity.
    // The range takes in 0, as padding does.
    simd::Integers highs = {};
    simd::Bits lows = simd::Bits{} + 0x80000000u;
    for_each_block([&](int64_t at, Wide* x) ALWAYS_INLINE {
      for (size_t byte = 0; byte < kBlock * sizeof(T); byte += kLineBytes) Ahead(source, at).fetch(kPageBytes + byte);
      UNROLLED for (int i = 0; i < kParts; ++i) {
        const simd::Integers bits = (simd::Integers)x[i];
        highs = bits > highs ? bits : highs, lows = (simd::Bits)bits > lows ? (simd::Bits)bits : lows;
      }
    });
    const uint32_t ends[] = {simd::largest<uint32_t, kLanes>(lows), uint32_t(simd::largest<int32_t, kLanes>(highs))};
    const float low = simd::read<float>(ends), range = std::max(simd::read<float>(ends + 1) - low, kTiny);
    const float inverse = Instructions::kLevels / range;
    const float scales[] = {range / Instructions::kLevels + 0 * range, low};
    std::memcpy(row_scales, scales, sizeof(scales));

    for_each_block([&](int64_t at, Wide* x) ALWAYS_INLINE {
      simd::Bits q[kParts];  // adding 2^23 leaves the nearest integer in the lowest byte, and zeros in the next two
      UNROLLED for (int i = 0; i < kParts; ++i) q[i] = (simd::Bits)((x[i] - low) * inverse + 0x1p23f);
      if constexpr (kLanes == 8) {
        const simd::Bits words = (q[0] & 0xffu) | q[1] << 8 | q[2] << 16 | q[3] << 24;
        std::memcpy(row + at, &words, kBlock);
      } else {
        UNROLLED for (int i = 0; i < kParts; ++i) simd::store_bytes(row + at + i * kLanes, q[i]);
      }
    });
    const float zero = -low * inverse + 0x1p23f;
    return static_cast<char>(simd::read<uint32_t>(&zero));
  }

 private:
  static constexpr float kTiny = 1e-15f;  // products of two such scales are still normal numbers

  static void pack_column(const float* source, int64_t depth, char* target) {
    constexpr int kRun = kBlock / 2, kStride = 4 * kColumns;
    const int64_t runs = padded(depth) / kRun;
    const auto weight = [&](int64_t run, int i) {
      const int64_t index = run / 2 * kBlock + place_in_block(i / 2, run % 2 * 2 + i % 2);
      return index < depth ? source[index] : 0.0f;
    };
    float scale = kTiny;
    for (int64_t run = 0; run < runs; ++run) {
      constexpr float kLargestSum = 65535 / Instructions::kLevels - kRun / 2;  // rounding adds a half to each weight
      float peak = 0, sum = 0;
      UNROLLED for (int i = 0; i < kRun; ++i) {
        peak = std::max(peak, std::abs(weight(run, i))), sum += std::abs(weight(run, i));
      }
      scale = std::max({scale, peak / 127, Instructions::kSumsRuns ? sum / kLargestSum : 0});
    }
    int32_t total = 0, correction = 0;
    for (int64_t run = 0; run < runs; ++run) {
      int32_t sum = 0;
      UNROLLED for (int i = 0; i < kRun; ++i) {
        const int32_t w = static_cast<int32_t>(std::nearbyint(weight(run, i) / scale));
        target[kHeader + (run / 2 * kBlockWords + i / 2) * kStride + run % 2 * 2 + i % 2] = static_cast<char>(w);
        sum += w;
      }
      total += sum;
      if constexpr (Instructions::kSumsRuns) {
        const int16_t offset = -sum * Instructions::kLevels / 2;
        std::memcpy(target + kHeader + (padded(depth) / 4 + run / 2) * kStride + run % 2 * 2, &offset, 2);
        correction -= offset;
      }
    }
    const float total_as_float = total;
    std::memcpy(target, &scale, 4), std::memcpy(target + kStride, &total_as_float, 4);
    std::memcpy(target + 2 * kStride, &correction, 4);
  }

  // Which of a block's numbers a byte holds. AVX2 joins four vectors into words by shifts, which needs no shuffle.
  static constexpr int place_in_block(int word, int byte) { return kLanes == 8 ? word + 8 * byte : 4 * word + byte; }
};
