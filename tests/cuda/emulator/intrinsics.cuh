// The two PTX instructions of csrc/intrinsics.cuh, which this file shadows.
#pragma once

inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
