// The softmax of a short row, and the largest number of one.
#pragma once

#include <algorithm>
#include <limits>

#include "activation.h"

namespace simd {

// The first `count` lanes, and minus infinity in the others.
inline Wide lowest_after(Wide x, int64_t count) {
  return first_or(x, count, splat(-std::numeric_limits<float>::infinity()));
}

template <typename T>
inline Wide load_or_lowest(const T* source, int64_t count) {
  return count >= kLanes ? load(source) : lowest_after(load_first(source, count), count);
}

// NaN if the row has one.
template <typename T>
inline float largest_of(const T* row, int64_t width) {
  Wide peaks = splat(-std::numeric_limits<float>::infinity());
  Bits is_nan = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Wide x = load_or_lowest(row + i, width - i);
    peaks = x > peaks ? x : peaks;
    is_nan |= (Bits)(x != x);
  }
  return largest<uint32_t, kLanes>(is_nan) ? std::numeric_limits<float>::quiet_NaN() : largest<float, kLanes>(peaks);
}

template <typename T>
inline void softmax(const T* row, int64_t width, float* weights) {
  const float peak = largest_of(row, width);
  // Worked out twice, since a masked load of what was just stored would stall.
  const auto weight = [=](int64_t i) { return exp2_of_negative((load_or_lowest(row + i, width - i) - peak) * kLog2E); };
  Wide totals = {};
  for (int64_t i = 0; i < width; i += kLanes) totals += weight(i);
  const float factor = 1 / sum<kLanes>(totals);
  for (int64_t i = 0; i < width; i += kLanes) store_first(weights + i, weight(i) * factor, width - i);
}

}  // namespace simd
