// What Python asks of the dense kernels. cpu/problems.py mirrors these structs, field by field.
#pragma once

#include "activation.h"

// `activation(conv(input) + bias + residual)`. Images are contiguous, with channels last.
struct Convolution {
  int64_t batch, height, width, channels;  // of the input
  int64_t out_height, out_width, out_channels;
  int64_t taps_y, taps_x, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
  int64_t depth;  // the floats that one tap reads: `channels`, or more to take in the pixels on its right
  Activation activation;
  const float* input;
  const float* weights;   // in panels
  const float* bias;      // or null
  const float* residual;  // or null; it may be the output
  float* output;
  const float* zeros;  // [depth], read in place of padding

  const float* pixel(int64_t image, int64_t y, int64_t x) const {
    const bool inside = uint64_t(y) < uint64_t(height) && uint64_t(x) < uint64_t(width);
    return inside ? input + ((image * height + y) * width + x) * channels : zeros;
  }
};

// [B,H,rows,columns], with the columns side by side.
struct Heads {
  const float* data;
  int64_t batch_stride, head_stride, row_stride;

  const float* row(int64_t batch, int64_t head, int64_t index) const {
    return data + batch * batch_stride + head * head_stride + index * row_stride;
  }
};

struct Attention {
  int64_t batch, heads, queries, keys, depth, width;  // B, H, Q, K, D and E
  Heads query, key, value, mask;                      // the mask is added to the scores; its data may be null
  float* output;                                      // [B,Q,H,E]
  float scale;
};
