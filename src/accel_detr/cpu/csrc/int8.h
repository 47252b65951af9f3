// Products of 8-bit integers, with scales that are found while packing and so need no calibration.
//
// A row (one pixel or token) becomes `low + step * q`, with q from 0 to kLevels. A column of weights becomes
// `scale * w`, with w from -127 to 127. Their product is `scale * (step * sum(q w) + low * sum(w))`, and sum(q w) is exact.
#pragma once

#include <cmath>
#include <limits>

#include "instructions.h"

constexpr int kBlock = 32, kBlockWords = kBlock / 4;  // depths are padded to whole blocks

#if defined(ACCEL_DETR_HAS_VNNI)
struct Vnni {
  static constexpr int kLevels = 255;
  static constexpr float kLargestRun = std::numeric_limits<float>::infinity();

  template <typename Tile, typename Totals>
  static INLINED void multiply(Totals& totals, const char* const* rows, const char* panel, int64_t words, Ahead ahead) {
    for (int64_t word = 0; word < words; word += 2) {
      ahead.fetch(32 * word);
      UNROLLED for (int i = 0; i < 2; ++i) {
        Tile::step(totals, rows, panel, word + i, [](simd::Bits& sum, simd::Bits left, simd::Bits right) ALWAYS_INLINE {
          add_four_products(sum, left, right);
        });
      }
    }
  }
};
#endif

#if defined(ACCEL_DETR_HAS_BYTE_PAIRS)
// Without VNNI, widening each product to 32 bits would cost as much as making it. So a 16-bit lane sums a run of 16
// products, half of a block, before it is widened. That cannot overflow, whatever the input: activations have 7 bits,
// and each column's scale keeps the positive weights of every run, and the negative ones, to a sum of 32767 / 127.
struct BytePairs {
  static constexpr int kLevels = 127;
  static constexpr float kLargestRun = 32767 / kLevels - kBlock / 4;  // rounding adds up to a half for each weight

  template <typename Tile, typename Totals>
  static INLINED void multiply(Totals& totals, const char* const* rows, const char* panel, int64_t words, Ahead ahead) {
    for (int64_t word = 0; word < words; word += kBlockWords) {
      Totals runs;
      Tile::step(runs, rows, panel, word, [](simd::Bits& run, simd::Bits left, simd::Bits right) ALWAYS_INLINE {
        run = two_products(left, right);
      });
      UNROLLED for (int i = 1; i < kBlockWords; ++i) {
        if (i % 2) ahead.fetch(32 * (word + i - 1));
        Tile::step(runs, rows, panel, word + i, [](simd::Bits& run, simd::Bits left, simd::Bits right) ALWAYS_INLINE {
          add_16_bit(run, two_products(left, right));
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

// A panel is each column's scale, each column's sum(w), then the words. A row is its bytes, then `step` and `low`.
template <typename Instructions, int kRows, int kVectors>
struct Int8 : Tile<kRows, kVectors> {
  using Number = float;
  static constexpr bool kPacksInput = true;
  static constexpr int kInputBits = Instructions::kLevels == 255 ? 8 : 7;
  static constexpr int kLanes = simd::kLanes, kColumns = kVectors * kLanes, kHeader = 2 * kColumns * sizeof(float);

  static constexpr int64_t padded(int64_t depth) { return divide_up(depth, kBlock) * kBlock; }
  static constexpr int64_t panel_bytes(int64_t depth) { return kHeader + padded(depth) * kColumns; }
  static constexpr int64_t row_bytes(int64_t depth) { return padded(depth) + 2 * sizeof(float); }
  static constexpr int64_t fetched_bytes(int64_t depth) { return 8 * padded(depth); }

  INLINED void add_product(const char* const* rows, const char* panel, int64_t depth, Ahead ahead) {
    using Integers = simd::Vector<int32_t, kLanes>::Type;
    const int64_t bytes = padded(depth);
    simd::Bits totals[kRows][kVectors] = {};
    Instructions::template multiply<Int8>(totals, rows, panel + kHeader, bytes / 4, ahead);
    const float* header = reinterpret_cast<const float*>(panel);
    UNROLLED for (int r = 0; r < kRows; ++r) {
      const float step = simd::read<float>(rows[r] + bytes), low = simd::read<float>(rows[r] + bytes + sizeof(float));
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        const simd::Wide total = __builtin_convertvector((Integers)totals[r][v], simd::Wide);
        const simd::Wide product = step * total + low * simd::load(header + kColumns + v * kLanes);
        this->sums[r][v] += product * simd::load(header + v * kLanes);
      }
    }
  }

  // The weights are finite.
  static void pack_panel(const float* source, int64_t stride, int64_t columns, int64_t depth, char* panel) {
    std::memset(panel, 0, panel_bytes(depth));
    float* header = reinterpret_cast<float*>(panel);
    for (int64_t column = 0; column < std::min<int64_t>(columns, kColumns); ++column, source += stride) {
      const auto weight = [&](int64_t word, int byte) {
        const int64_t index = word / kBlockWords * kBlock + place_in_block(word % kBlockWords, byte);
        return index < depth ? source[index] : 0.0f;
      };
      float peak = 0, largest_run = 0;
      for (int64_t first = 0; first < padded(depth) / 4; first += kBlockWords) {
        for (int pair = 0; pair < 4; pair += 2) {
          float positive = 0, negative = 0;
          UNROLLED for (int i = 0; i < kBlock / 2; ++i) {
            const float w = weight(first + i / 2, pair + i % 2);
            positive += std::max(w, 0.0f), negative += std::max(-w, 0.0f), peak = std::max(peak, std::abs(w));
          }
          largest_run = std::max(largest_run, std::max(positive, negative));
        }
      }
      const float scale = std::max(std::max(peak / 127, largest_run / Instructions::kLargestRun), kTiny);
      int32_t sum = 0;
      for (int64_t word = 0; word < padded(depth) / 4; ++word) {
        UNROLLED for (int byte = 0; byte < 4; ++byte) {
          const int32_t w = static_cast<int32_t>(std::nearbyint(weight(word, byte) / scale));
          panel[kHeader + 4 * (word * kColumns + column) + byte] = static_cast<char>(w);
          sum += w;
        }
      }
      header[column] = scale, header[kColumns + column] = sum;
    }
  }

  // Of `(source - centre) * gains`. A NaN or an infinity makes all of the row's products NaN.
  template <typename T>
  static INLINED void pack_row(const T* source, const float* centre, const float* gains, int64_t depth, char* row) {
    using simd::Wide;
    constexpr int kParts = kBlock / kLanes;
    const auto for_each_block = [&](auto visit) ALWAYS_INLINE {
      Wide x[kParts];
      int64_t at = 0;
      for (; at + kBlock <= depth; at += kBlock) {
        UNROLLED for (int i = 0; i < kParts; ++i) {
          const int64_t from = at + i * kLanes;
          x[i] = (simd::load(source + from) - simd::load(centre + from)) * simd::load(gains + from);
        }
        visit(at, x);
      }
      if (at == depth) return;
      for (int64_t i = 0, from = at; i < kParts; ++i, from += kLanes) {
        const auto rest = [&](auto* numbers) { return from < depth ? simd::load_first(numbers + from, depth - from) : Wide{}; };
        x[i] = (rest(source) - rest(centre)) * rest(gains);
      }
      visit(at, x);
    };

    Wide highs = {}, lows = {}, zero_or_nan = {};  // the range takes in 0, as padding does
    for_each_block([&](int64_t, Wide* x) ALWAYS_INLINE {
      Wide high = x[0], low = x[0], sum = x[0];
      UNROLLED for (int i = 1; i < kParts; ++i) high = x[i] > high ? x[i] : high, low = x[i] < low ? x[i] : low, sum += x[i];
      highs = high > highs ? high : highs, lows = low < lows ? low : lows, zero_or_nan += 0.0f * sum;
    });
    const float low = -simd::largest<kLanes>(-lows), range = simd::largest<kLanes>(highs) - low;
    const float inverse = Instructions::kLevels / std::max(range, kTiny);
    const float scales[] = {std::max(range, kTiny) / Instructions::kLevels + simd::sum<kLanes>(zero_or_nan), low};
    std::memcpy(row + padded(depth), scales, sizeof(scales));

    for_each_block([&](int64_t at, Wide* x) ALWAYS_INLINE {
      simd::Bits q[kParts];  // adding 2^23 leaves the nearest integer in the lowest byte, and zeros in the next two
      UNROLLED for (int i = 0; i < kParts; ++i) q[i] = (simd::Bits)((x[i] - low) * inverse + 0x1p23f);
      if constexpr (kLanes == 8) {
        const simd::Bits words = (q[0] & 0xffu) | q[1] << 8 | q[2] << 16 | q[3] << 24;
        std::memcpy(row + at, &words, kBlock);
      } else {
        UNROLLED for (int i = 0; i < kParts; ++i) {
          const auto bytes = __builtin_convertvector(q[i], typename simd::Vector<uint8_t, kLanes>::Type);
          std::memcpy(row + at + i * kLanes, &bytes, kLanes);
        }
      }
    });
  }

 private:
  static constexpr float kTiny = 1e-15f;  // products of two such scales are still normal numbers

  // Which of a block's numbers a byte holds. AVX2 joins four vectors into words by shifts, which needs no shuffle.
  static constexpr int place_in_block(int word, int byte) { return kLanes == 8 ? word + 8 * byte : 4 * word + byte; }
};
