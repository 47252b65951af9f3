// Vectors of floats on GCC's and Clang's vector extensions, which compile to AVX-512, AVX2, SSE or NEON alike.
#pragma once

#include <cstdint>
#include <cstring>

namespace simd {

#if defined(ACCEL_DETR_LANES)  // runs the code of a wider CPU on a narrower one
constexpr int kLanes = ACCEL_DETR_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <typename T, int N>
struct Vector {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <int N>
using Floats = typename Vector<float, N>::Type;
template <int N>
using Words = typename Vector<uint32_t, N>::Type;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <typename To>
inline To read(const void* source) {
  To result;
  std::memcpy(&result, source, sizeof(To));
  return result;
}

template <int N>
inline Words<N> load_bits(const void* source) {
  return __builtin_convertvector(read<typename Vector<uint16_t, N>::Type>(source), Words<N>);
}

template <int N>
inline Floats<N> load(const float* source) {
  return read<Floats<N>>(source);
}

template <int N>
inline Floats<N> load(const BFloat16* source) {
  return (Floats<N>)(load_bits<N>(source) << 16);
}

// By hand, because _Float16 needs GCC 12.
template <int N>
inline Floats<N> load(const Float16* source) {
  const Words<N> half = load_bits<N>(source);
  const Words<N> exponent = half & 0x7c00u;
  const Words<N> rebiased = ((half & 0x7fffu) << 13) + (112u << 23);
  const Words<N> normal = rebiased + ((Words<N>)(exponent == 0x7c00u) & (112u << 23));  // infinity and NaN stay so
  const Words<N> subnormal = (Words<N>)((Floats<N>)(rebiased + (1u << 23)) - 0x1p-14f);
  const Words<N> is_subnormal = (Words<N>)(exponent == 0u);
  return (Floats<N>)((normal & ~is_subnormal) | (subnormal & is_subnormal) | ((half & 0x8000u) << 16));
}

template <int N>
inline void store(float* target, Floats<N> vector) {
  std::memcpy(target, &vector, sizeof(vector));
}

template <int N>
inline float sum(Floats<N> vector) {
  if constexpr (N == 1) {
    return vector[0];
  } else {
    const float* lanes = reinterpret_cast<const float*>(&vector);
    return sum<N / 2>(load<N / 2>(lanes) + load<N / 2>(lanes + N / 2));
  }
}

// The widest vector.
using Wide = Floats<kLanes>;

inline Wide load(const float* source) { return load<kLanes>(source); }
inline void store(float* target, Wide vector) { store<kLanes>(target, vector); }
inline Wide splat(float x) { return x - Wide{}; }

// The first `count` lanes, which may be none or all. The others are neither read nor written.
inline Wide load_first(const float* source, int64_t count) {
  if (count >= kLanes) return load(source);
  float lanes[kLanes] = {};
  if (count > 0) std::memcpy(lanes, source, count * sizeof(float));
  return load(lanes);
}

inline void store_first(float* target, Wide vector, int64_t count) {
  if (count >= kLanes) return store(target, vector);
  float lanes[kLanes];
  store(lanes, vector);
  if (count > 0) std::memcpy(target, lanes, count * sizeof(float));
}

// NaN in `x` comes through.
inline Wide at_least(Wide x, Wide low) { return low > x ? low : x; }

}  // namespace simd
