// Attention: dropout(softmax(masked(scale * q * k^T))) * v, for each head of each batch item.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/base/span.h"

namespace paddle_ext::attention {

// One head's matrix. Its rows are `stride` elements apart.
struct Rows {
  void* data;
  Element element;
  int64_t count;
  int64_t size;
  int64_t stride;

  Rows Part(int64_t begin, int64_t rows) const {
    return {static_cast<char*>(data) + begin * stride * SizeOf(element), element, rows, size,
            stride};
  }
};

// [batch, length, heads, size] or [batch, heads, length, size], in float32 or a half type.
struct Heads {
  Span span;
  int64_t heads = 0;
  int64_t length = 0;
  int64_t size = 0;
  bool heads_first = false;

  Rows Of(int64_t item, int64_t head) const {
    const int64_t first = item * heads * length + head * (heads_first ? length : 1);
    return {span.Part(first * size, 0).data, span.element, length, size,
            heads_first ? size : heads * size};
  }
};

// [batch, heads, queries, keys], where each size may be 1. It has one of the two arrays, or none.
struct Mask {
  const float* added = nullptr;
  const uint8_t* allowed = nullptr;  // where it is 0, the score is replaced with `masked_score`
  int64_t batch = 1;
  int64_t heads = 1;
  int64_t queries = 1;
  int64_t keys = 1;

  int64_t SliceOf(int64_t item, int64_t head) const { return item % batch * heads + head % heads; }
};

struct Problem {
  int64_t batch = 0;
  Heads q;
  Heads k;  // consecutive heads of q share one of k and v
  Heads v;
  float scale = 1;
  Mask mask;
  bool causal = false;  // whether `masked_score` is added where a key's index exceeds the query's
  float masked_score = 0;
  // The dropout's mask, or null: [batch, heads, queries, (keys + 7) / 8], as DrawMask leaves it.
  const uint8_t* kept = nullptr;
  float keep = 1;  // what the surviving weights are divided by
  // The softmax, in place, of a row that has NaN or no finite maximum. It must not throw.
  std::function<void(float* row, int64_t size)> irregular_softmax;

  int64_t group() const { return q.heads / k.heads; }
};

struct Forward : Problem {
  Heads out;
};

// The weights are computed again, so the forward pass saves nothing.
struct Backward : Problem {
  Heads out_grad;
  // Each is left out if it is empty.
  Heads q_grad;
  Heads k_grad;
  Heads v_grad;
};

}  // namespace paddle_ext::attention
