// One step of a flat, sharded optimizer on Paddle's tensors, whatever its rule. The tensors are the
// init op's outputs, which ops.yaml describes. A pointer is null for an absent one.
#pragma once

#include <string>
#include <vector>

#include "kernels/optim/problem.h"
#include "ops/optim/state.h"
#include "ops/optim/topology.h"
#include "runtime/op/kernel.h"

namespace ext_ops {

struct InPlaceList {
  const std::vector<const phi::DenseTensor*>& in;
  std::vector<phi::DenseTensor*> out;
};

// The buffers of the fp32 or of the half parameters.
struct FlatTensors {
  const phi::DenseTensor* weights;
  const phi::DenseTensor* grads;
  const phi::DenseTensor* accumulated;
};

struct StepTensors {
  InPlaceList param;
  InPlaceList grad;
  LayoutTensors layout;
  FlatTensors fp32;
  FlatTensors half;
  struct {
    phi::DenseTensor* first;
    phi::DenseTensor* second;
    phi::DenseTensor* second_max;
    phi::DenseTensor* beta1_pow;
    phi::DenseTensor* beta2_pow;
  } moments;
  struct {
    phi::DenseTensor* calls;
    phi::DenseTensor* has_grad;
    phi::DenseTensor* stop_update;
  } accumulation;
  struct {
    const phi::DenseTensor& learning_rate;
    const phi::DenseTensor& loss_scale;
    const phi::DenseTensor* skip_update;
  } controls;
  struct {
    phi::DenseTensor* step;
    phi::DenseTensor* found_inf;
    phi::DenseTensor* grad_norm;
    phi::DenseTensor* skipped_steps;
  } results;
};

template <typename T>
struct PerParam {
  const std::vector<T>& each;  // or empty
  T all;

  T operator[](size_t index) const { return each.empty() ? all : each[index]; }
};

struct ParamSettings {
  PerParam<float> rate;
  PerParam<float> decay;
  PerParam<float> beta1;
  PerParam<float> beta2;
  PerParam<float> epsilon;
  PerParam<int> clipped;
};

struct StepSettings {
  paddle_ext::optim::Options options;
  RankSettings ranks;
  ParamSettings params;
  bool accumulate_in_fp32;
  bool adopt_grad;
};

paddle_ext::optim::Phase ParsePhase(const std::string& name);

template <typename Context>
void RunStep(const Context& dev_ctx, const StepTensors& tensors, const StepSettings& settings);

}  // namespace ext_ops
