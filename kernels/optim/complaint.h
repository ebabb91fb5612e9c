// Why a step cannot be taken. A GPU hands this to the host as one word, which is 0 if all is well.
#pragma once

#include <cstdint>
#include <string>

#include "kernels/base/errors.h"

namespace paddle_ext::optim {

// NOLINTNEXTLINE(performance-enum-size): it fills the room beside `value`
enum class Fault : uint32_t {
  kNone,
  kUnusableRate,
  kUnusableLossScale,
  kRefused,  // by another rank
  kOtherRate,
  kOtherSettings,
  kOtherWeights,
};

struct Complaint {
  Fault fault = Fault::kNone;
  float value = 0;  // that is unusable

  constexpr explicit operator bool() const { return fault != Fault::kNone; }
};

// Throws if there is a complaint. `when` is for one that is not about this call.
inline void Raise(Complaint complaint, const std::string& when = "") {
  const auto [fault, value] = complaint;
  const std::string found = when.empty() ? "" : ". This was found" + when;
  switch (fault) {
    case Fault::kNone:
      return;
    case Fault::kUnusableRate:
      Fail("learning_rate must be finite, got learning_rate = ", value, when);
    case Fault::kUnusableLossScale:
      Fail("global_scale must be positive and finite, got global_scale = ", value, when);
    case Fault::kRefused:
      Fail(
          "another rank refused this step, and its own error says why. It has a change to its "
          "optimizer that cannot take effect, or a learning rate that is not finite",
          found);
    case Fault::kOtherRate:
      Fail(
          "the ranks differ in their learning rate. Set it on every rank, and give a scheduler "
          "such as ReduceOnPlateau a loss that is averaged over the ranks",
          found);
    case Fault::kOtherSettings:
      Fail(
          "the ranks differ in their step count, loss scale, clip norm, betas or epsilon, or in a "
          "parameter's rate or decay. Load state and change settings on every rank",
          found);
    case Fault::kOtherWeights:
      Fail("the ranks differ in their weights. Load or set weights on every rank", found);
  }
}

}  // namespace paddle_ext::optim
