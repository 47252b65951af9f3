// The exponential, and the activations that kernels apply to their results. NaN stays NaN in all of them.
#pragma once

#include "simd.h"

// Mirrors cpu/bindings.py.
enum Activation : int64_t { kNone, kRelu, kSilu, kGelu };

namespace simd {

constexpr float kLog2E = 1.44269504f;

// 2^x for x <= 0, to a relative error of 2e-7, or of 1e-4 if `kIsRough`. Results below 2^-86 become 0.
template <bool kIsRough = false>
inline Wide exp2_of_negative(Wide x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves the result's exponent in the low bits
  const Wide shifted = x + kRound, r = x - (shifted - kRound);
  const Wide series =
      kIsRough ? 1.0f + r * (0.6932829f + r * (0.2422110f + r * 0.05500893f))
               : 1.0f + r * (0.6931470f + r * (0.2402224f + r * (0.05550733f + r * (0.009671513f + r * 0.001326473f))));
  return x < -86.0f ? Wide{} : series * (Wide)((Bits)shifted << 23);
}

inline Wide magnitude(Wide x) { return (Wide)((Words<kLanes>)x & 0x7fffffffu); }

inline Wide silu(Wide x) {
  const Wide e = exp2_of_negative(-kLog2E * magnitude(x));
  return (x < 0.0f ? x * e : x) / (1.0f + e);
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, within 1e-7.
inline Wide gelu(Wide x) {
  const Wide t = 1.0f / (1.0f + 0.231641888f * magnitude(x));
  const Wide series =
      t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  const Wide tail = series * exp2_of_negative(-0.5f * kLog2E * x * x);
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// Calls visit(function), so that the choice is made outside the caller's loop.
template <typename Visit>
inline void with_activation(Activation activation, const Visit& visit) {
  if (activation == kRelu) return visit([](Wide x) { return at_least(x, Wide{}); });
  if (activation == kSilu) return visit([](Wide x) { return silu(x); });
  if (activation == kGelu) return visit([](Wide x) { return gelu(x); });
  visit([](Wide x) { return x; });
}

}  // namespace simd
