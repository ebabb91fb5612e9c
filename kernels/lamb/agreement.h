// Finds ranks that differ in what they must have in common. Each rank adds short hashes, its marks,
// to a sum that the step needs anyway, so this costs no message. Both back ends use it.
#pragma once

#include <cstdint>

#include "kernels/lamb/layout.h"

namespace paddle_ext::lamb {

enum class Difference : uint8_t { kNone, kRate, kSettings, kWeights };

constexpr const char* Describe(Difference difference) {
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
// marks were equal. The rate's comes first, and then each part's settings' and weights'.
struct Marks {
  double* sums;
  int64_t nranks;  // in each part
  int64_t nparts;

  static constexpr int64_t Size(int64_t nparts) { return 2 * (1 + 2 * nparts); }

  // Those of the other parts must be zero.
  constexpr void Write(int64_t part, uint64_t rate, uint64_t settings, double weights) const {
    WriteOne(0, rate);
    WriteOne(1 + 2 * part, settings);
    WriteOne(2 + 2 * part, static_cast<uint64_t>(weights));
  }

  // After the sum over all ranks, each of which gets the same answer.
  constexpr Difference Compare() const {
    if (Differ(0, nranks * nparts)) return Difference::kRate;
    for (int64_t part = 0; part < nparts; ++part) {
      if (Differ(1 + 2 * part, nranks)) return Difference::kSettings;
      if (Differ(2 + 2 * part, nranks)) return Difference::kWeights;
    }
    return Difference::kNone;
  }

 private:
  // With 18 bits, the squares of 2^17 ranks add up exactly.
  constexpr void WriteOne(int64_t slot, uint64_t value) const {
    const auto mark = static_cast<double>(Hash(Hash(0, value), 0) >> 46);
    sums[2 * slot] = mark;
    sums[2 * slot + 1] = mark * mark;
  }

  // Whether the variance is positive. It is NaN after a failed collective, which raises by itself.
  constexpr bool Differ(int64_t slot, int64_t count) const {
    const double mean = sums[2 * slot] / static_cast<double>(count);
    return sums[2 * slot + 1] / static_cast<double>(count) > mean * mean;
  }
};

}  // namespace paddle_ext::lamb
