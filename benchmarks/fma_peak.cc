// Multiplies and adds as fast as a core can, in registers alone.
#include <array>
#include <cstdint>

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
using Vector = float __attribute__((vector_size(sizeof(float) * kLanes)));

// Returns the number of floating-point operations. `number` keeps the compiler from skipping them.
extern "C" int64_t MultiplyAndAdd(int64_t rounds, float* number) {
  constexpr int kChains = 12;  // enough to hide the latency, and few enough for 16 registers
  const Vector factor = Vector{} + *number;
  std::array<Vector, kChains> chains{};
  for (int i = 0; i < kChains; ++i) chains[i] += static_cast<float>(i);
  for (int64_t round = 0; round < rounds; ++round) {
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  Vector sum{};
  for (const Vector& chain : chains) sum += chain;
  for (int i = 0; i < kLanes; ++i) *number += sum[i];
  return rounds * kChains * kLanes * 2;
}
