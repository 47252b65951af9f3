// Copies and arithmetic on tensors with any strides. The arithmetic is in fp32, and rounds once, as torch's does.
#include <cmath>

#include "activation.h"
#include "tile.h"

// These mirror cpu/elementwise.py.
enum class Operation : int64_t {
  kCopy, kAdd, kSubtract, kMultiply, kDivide, kMultiplyAdd, kNegate, kClamp, kWhere, kSigmoid, kLogit, kSilu, kGelu
};
enum class Type : int64_t { kFloat32, kBFloat16, kBool, kOther };  // a copy within one type needs only its size

constexpr int kRank = 6;

struct Strided {
  char* data;  // or null, for `constant`
  Type type;
  int64_t size;
  int64_t strides[kRank];  // in bytes
  float constant;
};

// The last axes are the ones that the output has side by side. Unused ones come first, with a length of 1.
struct Elementwise {
  Operation operation;
  int64_t lengths[kRank];
  int64_t count;  // of the tensors: the output and its inputs
  Strided tensors[4];
};

namespace {

using simd::kLanes;
using simd::Wide;

constexpr int64_t kRun = 512;  // numbers that are converted at a time

// `count` numbers as floats side by side: where they lie, or in `room`.
INLINED const float* as_floats(const Strided& tensor, const char* first, int64_t count, float* room) {
  const int64_t stride = tensor.strides[kRank - 1];
  const auto convert = [&](auto number) ALWAYS_INLINE {
    if (!stride) return void(std::fill_n(room, count, number(first)));
    for (int64_t i = 0; i < count; ++i) room[i] = number(first + i * stride);
  };
  if (!tensor.data) {
    std::fill_n(room, count, tensor.constant);
  } else if (tensor.type == Type::kFloat32) {
    if (stride == 4) return reinterpret_cast<const float*>(first);
    convert([](const char* place) { return simd::read<float>(place); });
  } else if (tensor.type == Type::kBool) {
    convert([](const char* place) { return float(*place); });
  } else if (stride == 2) {
    const auto* halves = reinterpret_cast<const simd::BFloat16*>(first);
    for (int64_t i = 0; i < count; i += kLanes) simd::store(room + i, simd::load_first(halves + i, count - i));
  } else {
    convert([](const char* place) {
      const uint32_t bits = uint32_t(simd::read<uint16_t>(place)) << 16;
      return simd::read<float>(&bits);
    });
  }
  return room;
}

// By hand, since AVX-512's instruction flushes subnormal numbers, and torch does not.
INLINED uint16_t to_bfloat16(float x) {
  const uint32_t bits = simd::read<uint32_t>(&x);
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : 0x7fc0;
}

INLINED void write_floats(const Strided& tensor, const float* numbers, int64_t count, char* first) {
  const int64_t stride = tensor.strides[kRank - 1];
  if (tensor.type == Type::kFloat32) {
    for (int64_t i = 0; i < count; ++i) *reinterpret_cast<float*>(first + i * stride) = numbers[i];
  } else if (stride == 2) {
    for (int64_t i = 0; i < count; ++i) reinterpret_cast<uint16_t*>(first)[i] = to_bfloat16(numbers[i]);
  } else {
    for (int64_t i = 0; i < count; ++i) *reinterpret_cast<uint16_t*>(first + i * stride) = to_bfloat16(numbers[i]);
  }
}

// Calls visit(each operand's first address, rows, count) for blocks of the last two axes.
//
// Where an input lies across the last axis, blocks are nearly square, so that each cache line of it is used up.
template <typename Visit>
void for_each_block(const Elementwise& p, const Threads& threads, const Visit& visit) {
  const int64_t width = p.lengths[kRank - 1], height = p.lengths[kRank - 2];
  const Strided& input = p.tensors[1];
  const bool transposes = input.strides[kRank - 1] > input.size && input.strides[kRank - 2] == input.size;
  const int64_t run = std::min(width, transposes ? 32 : kRun), rows = std::min(height, transposes ? 64 : kRun / run);
  const int64_t across = divide_up(width, run), down = divide_up(height, rows);
  int64_t blocks = across * down;
  for (int axis = 0; axis < kRank - 2; ++axis) blocks *= p.lengths[axis];

  parallel_for_ranges(threads, blocks, run * rows, [&](int64_t begin, int64_t end) {
    const int64_t counts[kRank] = {p.lengths[0], p.lengths[1], p.lengths[2], p.lengths[3], down, across};
    const int64_t steps[kRank] = {1, 1, 1, 1, rows, run};
    int64_t index[kRank];
    for (int64_t axis = kRank - 1, rest = begin; axis >= 0; rest /= counts[axis--]) index[axis] = rest % counts[axis];
    for (int64_t block = begin; block < end; ++block) {
      char* firsts[4] = {};
      for (int i = 0; i < p.count; ++i) {
        if (!p.tensors[i].data) continue;
        firsts[i] = p.tensors[i].data;
        for (int axis = 0; axis < kRank; ++axis) firsts[i] += index[axis] * steps[axis] * p.tensors[i].strides[axis];
      }
      visit(firsts, std::min(rows, height - index[kRank - 2] * rows), std::min(run, width - index[kRank - 1] * run));
      for (int axis = kRank - 1; axis >= 0 && ++index[axis] == counts[axis]; --axis) index[axis] = 0;
    }
  });
}

template <int kSize>
void copy(const Elementwise& p, const Threads& threads) {
  const int64_t to = p.tensors[0].strides[kRank - 1], to_row = p.tensors[0].strides[kRank - 2];
  const int64_t from = p.tensors[1].strides[kRank - 1], from_row = p.tensors[1].strides[kRank - 2];
  const bool transposes_words = kSize == 4 && to == 4 && from_row == 4;
  for_each_block(p, threads, [=](char* const* firsts, int64_t rows, int64_t count) ALWAYS_INLINE {
    int64_t row = 0;
    for (; transposes_words && count % 4 == 0 && row + 4 <= rows; row += 4) {
      for (int64_t i = 0; i < count; i += 4) {
        simd::transpose_4x4(firsts[1] + row * 4 + i * from, from, firsts[0] + row * to_row + i * 4, to_row);
      }
    }
    for (; row < rows; ++row) {
      char* const target = firsts[0] + row * to_row;
      const char* const source = firsts[1] + row * from_row;
      if (to == kSize && from == kSize) {
        std::memmove(target, source, count * kSize);
        continue;
      }
      for (int64_t i = 0; i < count; ++i) std::memmove(target + i * to, source + i * from, kSize);
    }
  });
}

// Calls visit(each operand's first address, count) for runs along the last axis.
template <typename Visit>
void for_each_run(const Elementwise& p, const Threads& threads, const Visit& visit) {
  for_each_block(p, threads, [&](char* const* corners, int64_t rows, int64_t count) ALWAYS_INLINE {
    for (int64_t row = 0; row < rows; ++row) {
      char* firsts[4] = {};
      for (int i = 0; i < p.count; ++i) firsts[i] = corners[i] + row * p.tensors[i].strides[kRank - 2];
      visit(firsts, count);
    }
  });
}

template <int kInputs, typename Function>
void apply(const Elementwise& p, const Threads& threads, Function function) {
  const Strided& output = p.tensors[0];
  const bool writes_in_place = output.type == Type::kFloat32 && output.strides[kRank - 1] == 4;
  for_each_run(p, threads, [&](char* const* firsts, int64_t count) {
    alignas(64) float room[kInputs + 1][kRun];
    const float* inputs[kInputs];
    for (int i = 0; i < kInputs; ++i) inputs[i] = as_floats(p.tensors[i + 1], firsts[i + 1], count, room[i]);
    float* results = writes_in_place ? reinterpret_cast<float*>(firsts[0]) : room[kInputs];
    for (int64_t at = 0; at < count; at += kLanes) {
      Wide x[kInputs];
      UNROLLED for (int i = 0; i < kInputs; ++i) x[i] = simd::load_first(inputs[i] + at, count - at);
      simd::store_first(results + at, function(x), count - at);
    }
    if (!writes_in_place) write_floats(output, results, count, firsts[0]);
  });
}

Wide logit(Wide x, Wide eps) {
  x = simd::at_most(simd::at_least(x, eps), 1.0f - eps);
  Wide odds = x / (1.0f - x);
  for (int i = 0; i < kLanes; ++i) odds[i] = std::log(odds[i]);
  return odds;
}

}  // namespace

extern "C" void elementwise(const Elementwise* problem, char*, const Threads* team) {
  const Elementwise& p = *problem;
  const Threads& threads = *team;
  using X = const Wide*;
  switch (p.operation) {
    case Operation::kCopy:
      if (!p.tensors[1].data || p.tensors[1].type != p.tensors[0].type) break;
      if (p.tensors[0].size == 1) return copy<1>(p, threads);
      if (p.tensors[0].size == 2) return copy<2>(p, threads);
      return p.tensors[0].size == 4 ? copy<4>(p, threads) : copy<8>(p, threads);
    case Operation::kAdd:
      return apply<2>(p, threads, [](X x) { return x[0] + x[1]; });
    case Operation::kSubtract:
      return apply<2>(p, threads, [](X x) { return x[0] - x[1]; });
    case Operation::kMultiply:
      return apply<2>(p, threads, [](X x) { return x[0] * x[1]; });
    case Operation::kDivide:
      return apply<2>(p, threads, [](X x) { return x[0] / x[1]; });
    case Operation::kMultiplyAdd:
      return apply<3>(p, threads, [](X x) { return x[0] + x[1] * x[2]; });
    case Operation::kNegate:
      return apply<1>(p, threads, [](X x) { return -x[0]; });
    case Operation::kClamp:
      return apply<3>(p, threads, [](X x) { return simd::at_most(simd::at_least(x[0], x[1]), x[2]); });
    case Operation::kWhere:
      return apply<3>(p, threads, [](X x) { return x[0] != 0.0f ? x[1] : x[2]; });
    case Operation::kSigmoid:
      return apply<1>(p, threads, [](X x) { return simd::sigmoid(x[0]); });
    case Operation::kLogit:
      return apply<2>(p, threads, [](X x) { return logit(x[0], x[1]); });
    case Operation::kSilu:
      return apply<1>(p, threads, [](X x) { return simd::silu(x[0]); });
    case Operation::kGelu:
      return apply<1>(p, threads, [](X x) { return simd::gelu(x[0]); });
  }
  apply<1>(p, threads, [](X x) { return x[0]; });  // a copy that converts, or fills
}
