// Vectors of floats on GCC's and Clang's vector extensions, which compile to AVX-512, AVX2, SSE or NEON alike.
#pragma once

#include <cstdint>
#include <cstring>

// Defining ACCEL_DETR_LANES runs the code of a wider CPU on a narrower one.
#if !defined(ACCEL_DETR_LANES)
#if defined(__AVX2__)
#include <immintrin.h>
#define ACCEL_DETR_INTRINSICS
#endif
#if defined(__AVX512F__)
#define ACCEL_DETR_LANES 16
#elif defined(__AVX__)
#define ACCEL_DETR_LANES 8
#else
#define ACCEL_DETR_LANES 4
#endif
#endif

#define UNROLLED _Pragma("GCC unroll 16")
#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINED inline ALWAYS_INLINE

namespace simd {

constexpr int kLanes = ACCEL_DETR_LANES;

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
#if defined(ACCEL_DETR_INTRINSICS)  // GCC would widen each half by itself
  if constexpr (N == 8) return (Words<N>)_mm256_cvtepu16_epi32(read<__m128i>(source));
#if defined(__AVX512F__)
  if constexpr (N == 16) return (Words<N>)_mm512_cvtepu16_epi32(read<__m256i>(source));
#endif
#endif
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
    Floats<N / 2> halves[2];  // a copy: through a pointer, GCC would keep the caller's running sum in memory
    std::memcpy(halves, &vector, sizeof(vector));
    return sum<N / 2>(halves[0] + halves[1]);
  }
}

// The widest vector.
using Wide = Floats<kLanes>;
using Bits = Words<kLanes>;
using Integers = Vector<int32_t, kLanes>::Type;

inline Wide load(const float* source) { return load<kLanes>(source); }
inline Wide load(const BFloat16* source) { return load<kLanes>(source); }
inline void store(float* target, Wide vector) { store<kLanes>(target, vector); }
inline Wide splat(float x) { return x - Wide{}; }

// Rounds to nearest, ties to even.
inline void store(BFloat16* target, Wide vector) {
#if defined(ACCEL_DETR_INTRINSICS) && defined(__AVX512BF16__)
  const __m256bh halves = _mm512_cvtneps_pbh(vector);
#else
  const Bits bits = (Bits)vector, is_nan = (Bits)(vector != vector);
  const Bits rounded = ((bits + 0x7fffu + (bits >> 16 & 1u)) | is_nan) >> 16;
#if defined(ACCEL_DETR_INTRINSICS) && !defined(__AVX512F__)
  const __m256i words = (__m256i)rounded;
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
#else
  const auto halves = __builtin_convertvector(rounded, Vector<uint16_t, kLanes>::Type);
#endif
#endif
  std::memcpy(target, &halves, sizeof(halves));
}

// The lowest byte of each lane.
inline void store_bytes(char* target, Bits vector) {
#if defined(ACCEL_DETR_INTRINSICS) && defined(__AVX512F__)  // GCC would move each byte by itself
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)vector);
#else
  const auto bytes = __builtin_convertvector(vector, Vector<uint8_t, kLanes>::Type);
#endif
  std::memcpy(target, &bytes, sizeof(bytes));
}

#if defined(ACCEL_DETR_INTRINSICS) && !defined(__AVX512F__)
inline __m256i first_lanes(int64_t count) { return (__m256i)(Integers{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)); }
#endif

// The first `count` lanes, which may be none or all. The others are neither read nor written.
template <typename T>
INLINED Wide load_first(const T* source, int64_t count) {
  if (count >= kLanes) return load(source);
  if (count <= 0) return Wide{};
#if defined(ACCEL_DETR_INTRINSICS) && !defined(__SANITIZE_ADDRESS__)  // which does not check masked accesses
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#if defined(__AVX512BF16__)
  if constexpr (sizeof(T) == 2) {
    const __m256i halves = _mm256_maskz_loadu_epi16((1u << count) - 1, source);
    return load(reinterpret_cast<const BFloat16*>(&halves));
  }
#endif
#else
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(source, first_lanes(count));
#endif
#endif
  T lanes[kLanes] = {};
  std::memcpy(lanes, source, count * sizeof(T));
  return load(lanes);
}

template <typename T>
INLINED void store_first(T* target, Wide vector, int64_t count) {
  if (count >= kLanes) return store(target, vector);
  if (count <= 0) return;
#if defined(ACCEL_DETR_INTRINSICS) && !defined(__SANITIZE_ADDRESS__)
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_ps(target, (1u << count) - 1, vector);
#if defined(__AVX512BF16__)
  if constexpr (sizeof(T) == 2) {
    return _mm256_mask_storeu_epi16(target, (1u << count) - 1, (__m256i)_mm512_cvtneps_pbh(vector));
  }
#endif
#else
  if constexpr (sizeof(T) == 4) return _mm256_maskstore_ps(target, first_lanes(count), vector);
#endif
#endif
  T lanes[kLanes];
  store(lanes, vector);
  std::memcpy(target, lanes, count * sizeof(T));
}

// The first `count` lanes of `x`, and the others of `rest`.
inline Wide first_or(Wide x, int64_t count, Wide rest) {
  Integers lanes;
  for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes < int32_t(count) ? x : rest;
}

// Fills 64 bytes: up to `bytes` of them from `source`, and the rest with zeros.
INLINED void copy_line(char* target, const char* source, int64_t bytes) {
  if (bytes >= 64) return void(std::memcpy(target, source, 64));
#if defined(ACCEL_DETR_INTRINSICS) && defined(__AVX512BW__) && !defined(__SANITIZE_ADDRESS__)
  _mm512_storeu_si512(target, _mm512_maskz_loadu_epi8((uint64_t(1) << bytes) - 1, source));
#else
  std::memset(target, 0, 64);
  if (bytes) std::memcpy(target, source, bytes);
#endif
}

// Of numbers that are not NaN.
template <typename T, int N>
inline T largest(typename Vector<T, N>::Type vector) {
  if constexpr (N == 4) {
    using Four = decltype(vector);
    const Four swapped = {vector[2], vector[3], vector[0], vector[1]}, pairs = vector > swapped ? vector : swapped;
    return pairs[0] > pairs[1] ? pairs[0] : pairs[1];
  } else {
    typename Vector<T, N / 2>::Type halves[2];
    std::memcpy(halves, &vector, sizeof(vector));
    return largest<T, N / 2>(halves[0] > halves[1] ? halves[0] : halves[1]);
  }
}

// Copies 4x4 words of 32 bits, with rows for columns. The strides are in bytes. Compilers make shuffles of this.
inline void transpose_4x4(const char* source, int64_t source_stride, char* target, int64_t target_stride) {
  using Four = Floats<4>;
  const Four a = read<Four>(source), b = read<Four>(source + source_stride);
  const Four c = read<Four>(source + 2 * source_stride), d = read<Four>(source + 3 * source_stride);
  const Four ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
  const Four cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
  const auto write = [=](int row, Four words) { std::memcpy(target + row * target_stride, &words, sizeof(words)); };
  write(0, Four{ab_low[0], ab_low[1], cd_low[0], cd_low[1]});
  write(1, Four{ab_low[2], ab_low[3], cd_low[2], cd_low[3]});
  write(2, Four{ab_high[0], ab_high[1], cd_high[0], cd_high[1]});
  write(3, Four{ab_high[2], ab_high[3], cd_high[2], cd_high[3]});
}

// NaN in `x` comes through.
inline Wide at_least(Wide x, Wide low) { return low > x ? low : x; }
inline Wide at_most(Wide x, Wide high) { return high < x ? high : x; }

}  // namespace simd
