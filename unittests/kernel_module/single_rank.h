#pragma once

#include <vector>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/optim/backend.h"

// One rank's LAMB over unpadded tensors of one dtype, so that nothing is aligned.
class SingleRank {
 public:
  SingleRank(const std::vector<int64_t>& sizes, paddle_ext::Span weights, float* masters,
             float max_grad_norm, float epsilon)
      : sizes_(sizes), epsilon_(epsilon), moment1_(weights.size), moment2_(weights.size) {
    half_ = weights.element != paddle_ext::Element::kFloat32;
    if (half_)
      paddle_ext::cpu::Convert({masters, weights.size, paddle_ext::Element::kFloat32}, weights);
    problem_.groups[half_] = {weights,
                              {},
                              {},
                              half_ ? masters : static_cast<float*>(weights.data),
                              {0, weights.size},
                              moment1_.data(),
                              moment2_.data()};
    problem_.options.max_grad_norm = max_grad_norm;
    problem_.beta1_pow = &beta1_pow_;
    problem_.beta2_pow = &beta2_pow_;
    problem_.step = &step_;
    problem_.learning_rate = &learning_rate_;
    problem_.loss_scale = &loss_scale_;
    problem_.found_inf = &found_inf_;
    problem_.stop_update = &stop_update_;
  }

  // Returns found_inf.
  bool Step(paddle_ext::Span grads, paddle_ext::cpu::Machine machine) {
    problem_.groups[half_].grads = grads;
    problem_.params.clear();
    int64_t begin = 0;
    for (const int64_t size : sizes_) {
      const auto index = static_cast<int64_t>(problem_.params.size());
      problem_.params.push_back(
          {index, half_, {begin, begin + size}, grads.Part(begin, size).data, 1, 0.01F});
      problem_.params.back().epsilon = epsilon_;
      begin += size;
    }
    paddle_ext::optim::Step(problem_, paddle_ext::cpu::MakeBackend(problem_, machine).get(), {});
    return found_inf_;
  }

  const std::vector<float>& moment1() const { return moment1_; }

 private:
  std::vector<int64_t> sizes_;
  float epsilon_;
  std::vector<float> moment1_;
  std::vector<float> moment2_;
  paddle_ext::optim::Problem problem_;
  bool half_ = false;
  float beta1_pow_ = 0.9F;
  float beta2_pow_ = 0.999F;
  float learning_rate_ = 0.01F;
  float loss_scale_ = 1;
  int64_t step_ = 0;
  bool found_inf_ = false;
  bool stop_update_ = false;
};
