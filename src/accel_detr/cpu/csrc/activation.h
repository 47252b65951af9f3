// The exponential, and the activations that kernels apply to their results. NaN stays NaN in all of them.
#pragma once

#include "simd.h"

// Mirrors cpu/dense.py.
enum Activation : int64_t { kNone, kRelu, kSilu, kGelu };

namespace simd {

// e^x for x <= 0, to a relative error of 2e-7. Results below e^-60 become 0, so that products are not subnormal.
inline Wide exp_of_negative(Wide x) {
  constexpr float kRound = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const Wide shifted = x * 1.44269504f + kRound, n = shifted - kRound;
  const Wide r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts
  const Wide series =
      1.0f + r * (0.9999997f + r * (0.4999915f + r * (0.16667636f + r * (0.04189793f + r * 0.008290315f))));
  const Wide power = (Wide)(((Words<kLanes>)shifted + 127u) << 23);
  return x < -60.0f ? Wide{} : series * power;
}

inline Wide magnitude(Wide x) { return (Wide)((Words<kLanes>)x & 0x7fffffffu); }

inline Wide silu(Wide x) {
  const Wide e = exp_of_negative(-magnitude(x));
  return (x < 0.0f ? x * e : x) / (1.0f + e);
}

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, within 1e-7.
inline Wide gelu(Wide x) {
  const Wide t = 1.0f / (1.0f + 0.231641888f * magnitude(x));
  const Wide series =
      t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702715f))));
  const Wide tail = series * exp_of_negative(-0.5f * x * x);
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
