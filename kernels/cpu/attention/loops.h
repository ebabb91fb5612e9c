// What attention does between its matrix products. Built once per vector level.
#pragma once

#include <cstdint>

#include "kernels/attention/problem.h"
#include "kernels/cpu/levels.h"

namespace paddle_ext::cpu {

struct AttentionLoops {
  // Copies rows, times a factor, to consecutive floats. Returns the largest sum of a row's squares,
  // or infinity if one is NaN.
  float (*load)(float* to, const attention::Rows& from, float factor);
  void (*store)(const attention::Rows& to, const float* from, float factor);
  // nearest = max(nearest, bias - max(bias)), or 0 throughout if that row has no proper softmax.
  void (*approach)(float* nearest, const float* bias, int64_t size);
  // Adds `bias` unless it is null. Stops there, with false, at NaN or an infinite maximum.
  bool (*softmax)(float* row, const float* bias, int64_t size);
  // From the gradient of the weights to that of the scores.
  void (*softmax_grad)(float* gradient, const float* weights, int64_t size);
  // As in Paddle, a dropped gradient is multiplied by 0, whereas a dropped weight becomes 0.
  void (*drop)(float* row, const uint8_t* kept, int64_t size, float factor, bool is_gradient);
};

PADDLE_EXT_TABLE_FOR_EACH_LEVEL(AttentionLoops)

}  // namespace paddle_ext::cpu
