#include "kernels/comm/host_communicator.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/convert.h"

namespace paddle_ext {

void HostCommunicator::AllReduceMean(Span buffer) {
  // Dividing first keeps the sum from overflowing.
  const float share = 1.0F / static_cast<float>(size());
  if (buffer.element == Element::kFloat32) {
    cpu::Convert(buffer, buffer, share);
    AllReduceSum(buffer);
    return;
  }
  constexpr int64_t kChunk = int64_t{2} << 20;
  std::vector<float> staging(std::min(kChunk, buffer.size));
  for (int64_t begin = 0; begin < buffer.size; begin += kChunk) {
    const Span chunk = buffer.Part(begin, std::min(kChunk, buffer.size - begin));
    const Span wide{staging.data(), chunk.size, Element::kFloat32};
    cpu::Convert(wide, chunk, share);
    AllReduceSum(wide);
    cpu::Convert(chunk, wide);
  }
}

}  // namespace paddle_ext
