// The exponential, and the activations that kernels apply to their results. NaN stays NaN in all of them.
#pragma once

#include "simd.h"

// Mirrors cpu/bindings.py.
enum Activation : int64_t { kNone, kRelu, kSilu, kGelu };

namespace simd {

constexpr float kLog2E = 1.44269504f;

// 2^x for x from -126 to 0, to a relative error of 2e-7, or of 1e-4 if `kIsRough`.
template <bool kIsRough = false>
inline Wide exp2_in_range(Wide x) {
  constexpr float kRound = 0x1.8p23f + 127;  // adding it leaves the result's exponent in the low bits
  const Wide shifted = x + kRound, r = x - (shifted - kRound);
  const Wide series =
      kIsRough ? 1.0f + r * (0.6932829f + r * (0.2422110f + r * 0.05500893f))
               : 1.0f + r * (0.6931470f + r * (0.2402224f + r * (0.05550733f + r * (0.009671513f + r * 0.001326473f))));
  return series * (Wide)((Bits)shifted << 23);
}

// The same for any x <= 0. Results below 2^-86 become 0.
template <bool kIsRough = false>
inline Wide exp2_of_negative(Wide x) {
  return x < -86.0f ? Wide{} : exp2_in_range<kIsRough>(x);
}

inline Wide magnitude(Wide x) { return (Wide)((Words<kLanes>)x & 0x7fffffffu); }

inline Wide sigmoid(Wide x) {
  const Wide e = exp2_of_negative(-kLog2E * magnitude(x));
  return (x < 0.0f ? e : splat(1.0f)) / (1.0f + e);
}

inline Wide silu(Wide x) {
  const Wide e = exp2_of_negative(-kLog2E * magnitude(x));
  return (x < 0.0f ? x * e : x) / (1.0f + e);
}

// x * Phi(x) = max(x, 0) - |x| * Phi(-|x|). The polynomial fits log2(Phi(-|x|)), for a result within 1.2e-7.
inline Wide gelu(Wide x) {
  const Wide a = at_most(magnitude(x), splat(10.0f));  // further out, the second term is below 1e-22
  const Wide high = -0.0531510892f + a * (0.00791633132f + a * (-0.000720493113f + a * 2.76638699e-05f));
  const Wide exponent = -0.999999352f + a * (-1.1511367f + a * (-0.458969844f + a * high));
  return at_least(x, Wide{}) - a * exp2_in_range(exponent);
}

// The same within 2e-5, for results that are rounded to bf16.
inline Wide rough_gelu(Wide x) {
  const Wide a = at_most(magnitude(x), splat(10.0f));
  const Wide exponent = -1.0000798f + a * (-1.1492665f + a * (-0.46531153f + a * (-0.045541956f + a * 0.004128181f)));
  return at_least(x, Wide{}) - a * exp2_in_range<true>(exponent);
}

// Calls visit(function), so that the choice is made outside the caller's loop.
template <typename Output, typename Visit>
inline void with_activation(Activation activation, const Visit& visit) {
  if (activation == kRelu) return visit([](Wide x) { return at_least(x, Wide{}); });
  if (activation == kSilu) return visit([](Wide x) { return silu(x); });
  if (activation == kGelu) return visit([](Wide x) { return sizeof(Output) == 2 ? rough_gelu(x) : gelu(x); });
  visit([](Wide x) { return x; });
}

}  // namespace simd
