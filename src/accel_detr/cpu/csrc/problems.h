// What Python asks of the dense kernels. cpu/structs.py mirrors these structs, field by field.
#pragma once

#include "activation.h"

// A tensor's memory, in fp32 or bf16.
struct Numbers {
  void* data;
  int64_t is_bf16;

  int64_t size() const { return is_bf16 ? 2 : 4; }
  char* bytes() const { return static_cast<char*>(data); }

  // Calls visit(pointer), so that the choice is made outside the caller's loop.
  template <typename Visit>
  inline __attribute__((always_inline)) void typed(const Visit& visit) const {
    is_bf16 ? visit(static_cast<simd::BFloat16*>(data)) : visit(static_cast<float*>(data));
  }
};

// `activation(conv(input) + bias + residual)`. Images are contiguous, with channels last.
struct Convolution {
  int64_t batch, height, width, channels;  // of the input
  int64_t out_height, out_width, out_channels;
  int64_t taps_y, taps_x, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
  int64_t depth;  // the numbers that one tap reads: `channels`, or more to take in the pixels on its right
  Activation activation;
  Numbers input;     // in the type that the row multiplies, unless it packs its input
  Numbers residual;  // its data may be null, or the output's
  Numbers output;
  const char* weights;  // in panels
  const float* bias;    // or null
  const float* gains;   // [channels]. A row that packs its input takes `(input - centre) * gains`
  const float* centre;  // [channels], or null
  const char* zeros;    // read in place of padding
};

// The pixels that a convolution reads, where they lie or after packing.
struct Pixels {
  const char* data;
  int64_t bytes;  // of one

  explicit Pixels(const Convolution& c) : data(c.input.bytes()), bytes(c.channels * c.input.size()) {}

  const char* at(const Convolution& c, int64_t image, int64_t y, int64_t x) const {
    const bool inside = uint64_t(y) < uint64_t(c.height) && uint64_t(x) < uint64_t(c.width);
    return inside ? data + ((image * c.height + y) * c.width + x) * bytes : c.zeros;
  }
};

// [B,H,rows,columns], with the columns side by side.
struct Heads {
  const void* data;
  int64_t batch_stride, head_stride, row_stride;

  template <typename T>
  const T* row(int64_t batch, int64_t head, int64_t index) const {
    return static_cast<const T*>(data) + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

// All tensors are in the row's type.
struct Attention {
  int64_t batch, heads, queries, keys, depth, width;  // B, H, Q, K, D and E
  Heads query, key, value, mask;                      // the mask is added to the scores; its data may be null
  void* output;                                       // [B,Q,H,E]
  float scale;
};
