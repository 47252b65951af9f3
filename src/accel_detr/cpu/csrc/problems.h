// What Python asks of the dense kernels. cpu/structs.py mirrors these structs, field by field.
//
// Every kernel that a forward uses is `void kernel(const Problem*, char* workspace, const Threads*)`, so that a graph
// can hold it as a function and a struct.
#pragma once

#include <type_traits>

#include "activation.h"
#include "tile.h"

// Pixels or tokens in fp32 or bf16, each with its channels side by side. They may be a slice of a wider tensor's.
struct Numbers {
  void* data;
  int64_t is_bf16;
  int64_t pitch;  // the numbers from one pixel to the next

  int64_t size() const { return is_bf16 ? 2 : 4; }
  char* bytes() const { return static_cast<char*>(data); }

  // Calls visit(pointer), so that the choice is made outside the caller's loop.
  template <typename Visit>
  INLINED void typed(const Visit& visit) const {
    is_bf16 ? visit(static_cast<simd::BFloat16*>(data)) : visit(static_cast<float*>(data));
  }
};

// `activation(conv(input) + bias + residual) * scale + shift`. Pooling reads only its window, input and output.
struct Convolution {
  int64_t batch, height, width, channels;  // of the input
  int64_t out_height, out_width, out_channels;
  int64_t taps_y, taps_x, stride_y, stride_x, pad_y, pad_x, dilation_y, dilation_x;
  int64_t depth;  // the numbers that one tap reads: `channels`, or more to take in the pixels on its right
  Activation activation;
  int64_t adds_last;  // whether the residual is added after the shift instead
  float scale, shift;
  Numbers input;     // in the type that the row multiplies, unless it packs its input
  Numbers residual;  // its data may be null, or the output's
  Numbers output;
  const char* weights;  // in panels
  const float* bias;    // or null
  const float* gains;   // [channels]. A row that packs its input takes `(input - centre) * gains`
  const float* centre;  // [channels], or null
  const char* zeros;    // read in place of padding
};

// Takes a convolution's sums to its output.
template <typename Output, typename Activate>
struct Epilogue {
  Output* output;
  int64_t pitch;
  Numbers residual;
  bool adds_last;
  float scale, shift;
  Activate activate;

  // For the first `count` lanes, which may be all.
  INLINED void operator()(simd::Wide sum, int64_t pixel, int64_t channel, int64_t count = simd::kLanes) const {
    if (!residual.data) return simd::store_first(output + pixel * pitch + channel, activate(sum) * scale + shift, count);
    simd::Wide other;
    residual.typed([&](const auto* numbers) ALWAYS_INLINE {
      other = simd::load_first(numbers + pixel * residual.pitch + channel, count);
    });
    const simd::Wide y = activate(adds_last ? sum : sum + other) * scale + shift;
    simd::store_first(output + pixel * pitch + channel, adds_last ? y + other : y, count);
  }

  // Asks for the memory that `count` channels of a pixel will need.
  INLINED void fetch(int64_t pixel, int64_t channel, int64_t count) const {
    const auto fetch_from = [&](const auto* numbers, int64_t pitch) ALWAYS_INLINE {
      const Ahead first(numbers, pixel * pitch + channel);
      for (size_t byte = 0; byte < count * sizeof(*numbers); byte += kLineBytes) first.fetch(byte);
    };
    fetch_from(output, pitch);
    if (!residual.data || residual.data == output) return;
    residual.typed([&](const auto* numbers) ALWAYS_INLINE { fetch_from(numbers, residual.pitch); });
  }
};

// Calls visit(epilogue), so that the type and the activation are chosen outside the caller's loop.
template <typename Visit>
inline void with_epilogue(const Convolution& c, const Visit& visit) {
  c.output.typed([&](auto* output) {
    using Output = std::remove_pointer_t<decltype(output)>;
    simd::with_activation<Output>(c.activation, [&](auto activate) {
      using Finish = Epilogue<Output, decltype(activate)>;
      visit(Finish{output, c.output.pitch, c.residual, c.adds_last != 0, c.scale, c.shift, activate});
    });
  });
}

// The pixels that a convolution reads, where they lie or after packing.
struct Pixels {
  const char* data;
  int64_t bytes;  // of one

  explicit Pixels(const Convolution& c) : data(c.input.bytes()), bytes(c.input.pitch * c.input.size()) {}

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
