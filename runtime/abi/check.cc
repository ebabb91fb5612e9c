#include "runtime/abi/check.h"

#include <array>
#include <memory>

#include "kernels/base/errors.h"
#include "paddle/phi/core/dense_tensor.h"

namespace paddle_ext {

void RequireSameTensorLayout() {
  std::array<float, 8> values{};
  const auto holder =
      std::make_shared<phi::Allocation>(values.data(), sizeof(values), phi::CPUPlace());

  constexpr size_t kSize = sizeof(phi::DenseTensor);
  if (const size_t size = BytesWritten<phi::DenseTensor>(); size != kSize) {
    Fail<std::runtime_error>("paddle_ext does not fit this build of Paddle: its tensors take ",
                             size, " bytes, but its headers say ", kSize);
  }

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
