// The least that a kernel must do: read some arrays and write others, all in one pass.
#include <cstdint>

extern "C" void traffic(const float* const* inputs, int reads, float* const* outputs, int writes,
                        int64_t size, int threads) {
  using Line = float __attribute__((vector_size(32), aligned(4)));
  constexpr int kCount = sizeof(Line) / sizeof(float);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t at = 0; at < size; at += int64_t{2} * kCount) {
    Line low{};
    Line high{};
    for (int i = 0; i < reads; ++i) {
      low += *reinterpret_cast<const Line*>(inputs[i] + at);
      high += *reinterpret_cast<const Line*>(inputs[i] + at + kCount);
    }
    for (int i = 0; i < writes; ++i) {
      *reinterpret_cast<Line*>(outputs[i] + at) = low;
      *reinterpret_cast<Line*>(outputs[i] + at + kCount) = high;
    }
  }
}
