// Finds ranks that differ in what they must have in common. Each rank adds short hashes, its marks,
// to a sum that the step needs anyway, so this costs no message. Both back ends use it.
#pragma once

#include <cstdint>

#include "kernels/optim/complaint.h"
#include "kernels/optim/layout.h"

namespace paddle_ext::optim {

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
  constexpr Fault Compare(bool any_param_differs) const {
    const auto everyone = static_cast<double>(nranks * nparts);
    if (sums[kRefused] > 0) return Fault::kRefused;
    if (Differ(kRate, everyone)) return Fault::kOtherRate;
    if (Differ(kSettings, everyone) || any_param_differs) return Fault::kOtherSettings;
    // Not between parts: each computes the gradient of its copy of a tensor, on a GPU with its own
    // rounding, so copies may drift apart.
    for (int64_t part = 0; part < nparts; ++part) {
      if (Differ(kWeights + 2 * part, static_cast<double>(nranks))) return Fault::kOtherWeights;
    }
    return Fault::kNone;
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
