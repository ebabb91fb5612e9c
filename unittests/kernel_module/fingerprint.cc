// Prints a hash of the masters after a few steps in each dtype, to compare between architectures.
#include <cstdio>
#include <cstring>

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
    uint32_t hash = 0;
    for (const auto* values : {&weights, &masters}) {
      for (const float value : *values) {
        uint32_t bits = 0;
        std::memcpy(&bits, &value, sizeof(bits));
        hash = hash * 31 + bits;
      }
    }
    std::printf("%08x\n", hash);
  }
}
