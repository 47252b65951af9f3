// Neighbouring channels that move in one memory access, and are computed with as floats.
#pragma once

#include <intrinsics.cuh>

struct Float32 {
  float value;
  __device__ float widen() const { return value; }
  __device__ static Float32 round(float x) { return {x}; }
};

struct Float16 {
  unsigned short bits;
  __device__ float widen() const { return half_to_float(bits); }
  __device__ static Float16 round(float x) { return {float_to_half(x)}; }
};

// By hand, because the instruction needs sm_80.
struct BFloat16 {
  unsigned short bits;
  __device__ float widen() const { return __uint_as_float(unsigned(bits) << 16); }
  __device__ static BFloat16 round(float x) {
    const unsigned word = __float_as_uint(x), nearest_even = word + 0x7fffu + (word >> 16 & 1);
    return {(unsigned short)(x == x ? nearest_even >> 16 : 0x7fc0u)};
  }
};

// The compiler splits a copy of a struct into its members, but not a copy of a built-in vector.
template <int Bytes> struct Word;
template <> struct Word<2> { typedef unsigned short Type; };
template <> struct Word<4> { typedef unsigned Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<16> { typedef uint4 Type; };

template <typename T, int N>
struct Pack {
  typedef typename Word<N * sizeof(T)>::Type Bits;
  T items[N];

  // Zeros if `wanted` is false. Reading a clamped address instead would turn an infinite pixel into NaN.
  __device__ static Pack load(const T* base, long long offset, bool wanted) {
    Bits bits = {};
    if (wanted) bits = __ldg(reinterpret_cast<const Bits*>(base + offset));
    Pack pack;
    memcpy(&pack, &bits, sizeof(bits));
    return pack;
  }

  __device__ static void store(T* target, const float (&values)[N]) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < N; ++i) pack.items[i] = T::round(values[i]);
    Bits bits;
    memcpy(&bits, &pack, sizeof(bits));
    *reinterpret_cast<Bits*>(target) = bits;
  }

  __device__ float operator[](int i) const { return items[i].widen(); }
};

// target[0..N) += scale * pack, atomically.
template <typename T, int N>
__device__ inline void add_scaled(float* target, const Pack<T, N>& pack, float scale) {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201  // older ones lack the overload
  if constexpr (N == 4) {
    const float4 terms = {scale * pack[0], scale * pack[1], scale * pack[2], scale * pack[3]};
    atomicAdd(reinterpret_cast<float4*>(target), terms);
  } else
#endif
  {
#pragma unroll
    for (int i = 0; i < N; ++i) atomicAdd(target + i, scale * pack[i]);
  }
}
