// Finds ranks that differ in what they must have in common. Each rank adds short hashes, its marks,
// to a sum that the step needs anyway, so this costs no message. Both back ends use it.
#pragma once

#include <cstdint>

#include "kernels/optim/layout.h"

namespace paddle_ext::optim {

enum class Difference : uint8_t { kNone, kRefused, kRate, kSettings, kWeights };

constexpr const char* Describe(Difference difference) {
  if (difference == Difference::kRefused) {
    return "another rank refused this step, and its own error says why. It has a change to its "
           "optimizer that cannot take effect, or a learning rate that is not finite";
  }
  if (difference == Difference::kRate) {
    return "the ranks differ in their learning rate. Set it on every rank, and give a scheduler "
           "such as ReduceOnPlateau a loss that is averaged over the ranks";
  }
  if (difference == Difference::kSettings) {
    return "the ranks differ in their step count, loss scale, clip norm, betas or epsilon, or in a "
           "parameter's rate or decay. Load state and change settings on every rank";
  }
  return "the ranks differ in their weights. Load or set weights on every rank";
}

constexpr uint64_t Hash(uint64_t hash, uint64_t value) {
  hash = (hash + value + 1) * 0x9E3779B97F4A7C15;
  return hash ^ (hash >> 29);
}

// Of a few elements from the first to the last: reading all would cost a pass over the weights.
// The results of all parameters are added, which a double does exactly.
template <typename BitsAt>
constexpr double HashSample(int64_t index, Range elements, const BitsAt& bits_at) {
  constexpr int64_t kSamples = 8;
  auto hash = static_cast<uint64_t>(index);
  for (int64_t i = 0; i < kSamples; ++i) {
    const int64_t offset = (elements.end - elements.begin - 1) * i / (kSamples - 1);
    hash = Hash(hash, bits_at(elements.begin + offset));
  }
  return static_cast<double>(hash >> 32);
}

// Each mark takes two doubles, itself and its square. The sums of these over ranks tell whether all
// marks were equal. After the number of ranks that refuse the step come the marks of the rate, of
// the settings and of each part's weights. In a partitioned model, each parameter then has the
// number of ranks that hold some of it, and the mark of its own rate and decay.
struct Marks {
  double* sums;
  int64_t nranks;  // in each part
  int64_t nparts;

  static constexpr int64_t Size(int64_t nparts, int64_t model_size) {
    return kWeights + 2 * nparts + 3 * model_size;
  }

  // Those of the other parts, and of their parameters, must be zero.
  constexpr void Write(int64_t part, bool refused, uint64_t rate, uint64_t settings,
                       double weights) const {
    sums[kRefused] = refused ? 1 : 0;
    WriteOne(kRate, rate);
    WriteOne(kSettings, settings);
    WriteOne(kWeights + 2 * part, static_cast<uint64_t>(weights));
  }
  constexpr void WriteParam(int64_t model_index, uint64_t settings) const {
    const int64_t at = Size(nparts, model_index);
    sums[at] = 1;
    WriteOne(at + 1, settings);
  }

  // These two come after the sum over all ranks, each of which gets the same answer.
  constexpr bool ParamDiffers(int64_t model_index) const {
    const int64_t at = Size(nparts, model_index);
    return sums[at] > 1 && Differ(at + 1, sums[at]);
  }
  constexpr Difference Compare(bool any_param_differs) const {
    const auto everyone = static_cast<double>(nranks * nparts);
    if (sums[kRefused] > 0) return Difference::kRefused;
    if (Differ(kRate, everyone)) return Difference::kRate;
    if (Differ(kSettings, everyone) || any_param_differs) return Difference::kSettings;
    // Not between parts: each computes the gradient of its copy of a tensor, on a GPU with its own
    // rounding, so copies may drift apart.
    for (int64_t part = 0; part < nparts; ++part) {
      if (Differ(kWeights + 2 * part, static_cast<double>(nranks))) return Difference::kWeights;
    }
    return Difference::kNone;
  }

 private:
  static constexpr int64_t kRefused = 0;
  static constexpr int64_t kRate = 1;
  static constexpr int64_t kSettings = 3;
  static constexpr int64_t kWeights = 5;

  // With 18 bits, the squares of 2^17 ranks add up exactly.
  constexpr void WriteOne(int64_t at, uint64_t value) const {
    const auto mark = static_cast<double>(Hash(Hash(0, value), 0) >> 46);
    sums[at] = mark;
    sums[at + 1] = mark * mark;
  }

  // Whether the variance is positive. It is NaN after a failed collective, which raises by itself.
  constexpr bool Differ(int64_t at, double count) const {
    const double mean = sums[at] / count;
    return sums[at + 1] / count > mean * mean;
  }
};

}  // namespace paddle_ext::optim
