// Prints a hash for each dtype, of a few LAMB steps and of the norms, to compare architectures.
#include <cstdio>
#include <cstring>

#include "kernels/cpu/norm/norm.h"
#include "single_rank.h"

using namespace paddle_ext;

int main() {
  constexpr int64_t kSize = 20021;
  uint32_t seed = 1;
  const auto randomise = [&](Span target) {
    std::vector<float> values(kSize);
    for (float& value : values) {
      seed = seed * 1664525 + 1013904223;
      value = static_cast<float>(static_cast<int32_t>(seed) >> 8) * 0x1p-23F;
    }
    cpu::Convert(target, {values.data(), kSize, Element::kFloat32});
  };
  for (const Element element : {Element::kFloat32, Element::kFloat16, Element::kBFloat16}) {
    std::vector<float> weights(kSize);
    std::vector<float> grads(kSize);
    std::vector<float> masters(kSize);
    randomise({weights.data(), kSize, element});
    SingleRank lamb({21, 20000}, {weights.data(), kSize, element}, masters.data(), 1, 1e-6F);
    for (int step = 0; step < 3; ++step) {
      randomise({grads.data(), kSize, element});
      lamb.Step({grads.data(), kSize, element}, {});
    }
    constexpr int64_t kWidth = 70;
    std::vector<float> normalized(6 * kSize);
    for (const bool centred : {false, true}) {
      float* results = &normalized[centred ? 3 * kSize : 0];
      const Span x{weights.data(), kSize / kWidth * kWidth, element};
      const norm::Problem problem{x, kWidth, x.Part(0, kWidth), 1e-5, centred};
      cpu::Normalize(norm::Forward{problem, {}, results});
      const Span scale_grad{results + 2 * kSize, kWidth, element};
      cpu::Normalize(norm::Backward{problem, grads.data(), results + kSize, scale_grad, {}});
    }
    uint32_t hash = 0;
    for (const auto* values : {&weights, &masters, &normalized}) {
      for (const float value : *values) {
        uint32_t bits = 0;
        std::memcpy(&bits, &value, sizeof(bits));
        hash = hash * 31 + bits;
      }
    }
    std::printf("%08x\n", hash);
  }
}
