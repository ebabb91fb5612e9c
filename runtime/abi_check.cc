#include "runtime/abi_check.h"

#include <algorithm>
#include <array>
#include <memory>
#include <new>

#include "kernels/errors.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {

void RequireSameTensorLayout() {
  constexpr unsigned char kUntouched = 0xA5;
  constexpr size_t kSize = sizeof(phi::DenseTensor);
  std::array<float, 8> values{};
  const auto holder =
      std::make_shared<phi::Allocation>(values.data(), sizeof(values), phi::CPUPlace());

  // Paddle's constructor runs with room to spare. Its members end where it stops writing.
  alignas(phi::DenseTensor) std::array<unsigned char, 4 * kSize> memory;
  memory.fill(kUntouched);
  asm volatile("" : : "r"(memory.data()) : "memory");  // or the filling counts as a dead store
  auto* tensor = new (memory.data()) phi::DenseTensor();
  asm volatile("" : : "r"(memory.data()) : "memory");
  const auto last = std::find_if(memory.rbegin(), memory.rend(),
                                 [](unsigned char byte) { return byte != kUntouched; });
  if (const size_t size = memory.rend() - last; size != kSize) {
    Fail<std::runtime_error>("paddle_ext does not fit this build of Paddle: its tensors take ",
                             size, " bytes, but its headers say ", kSize);
  }
  tensor->~DenseTensor();

  // Paddle's code writes what our inline code reads, and the other way round.
  phi::DenseTensor view(holder, phi::DenseTensorMeta(phi::DataType::FLOAT32, {2, 3}));
  view.set_offset(sizeof(float));
  if (view.Holder() != holder || view.meta().dtype != phi::DataType::FLOAT32 ||
      view.meta().strides[0] != 3 || view.numel() != 6 || view.data() != &values[1]) {
    Fail<std::runtime_error>(
        "paddle_ext does not fit this build of Paddle: its tensors' members are not where its "
        "headers say");
  }
}

}  // namespace paddle_ext
