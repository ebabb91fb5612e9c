#include "ops/accumulate_parts.h"

#include <algorithm>

#include "generated/ops.h"
#include "kernels/base/errors.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/product/product.h"

namespace ext_ops {

namespace cpu = paddle_ext::cpu;
using phi::DenseTensor;

namespace {

int64_t IdAt(const DenseTensor& ids, int64_t index) {
  const bool is_long = ids.dtype() == phi::DataType::INT64;
  return is_long ? ids.data<int64_t>()[index] : ids.data<int32_t>()[index];
}

}  // namespace

template <typename T, typename Context>
void AccumulateEmbeddingGradientKernel(const Context& dev_ctx,
                                       const paddle::optional<DenseTensor>& earlier,
                                       const DenseTensor& weight, const DenseTensor& ids,
                                       const DenseTensor& out_grad, int64_t padding_idx,
                                       int64_t slot, DenseTensor* rest) {
  const int64_t rows = weight.dims()[0];
  const int64_t width = weight.dims()[1];
  AddPart<T>(dev_ctx, earlier, slot, rest, [&](T* sum, bool is_blank) {
    if (is_blank) std::fill_n(sum, rows * width, T{0});
    for (int64_t i = 0; i < ids.numel() && width > 0; ++i) {
      const int64_t id = IdAt(ids, i);
      if (id == padding_idx && padding_idx != -1) continue;
      if (id < 0 || id >= rows) paddle_ext::Fail("the id ", id, " is not among ", rows, " rows");
      const T* part = out_grad.data<T>() + i * width;
      T* row = sum + id * width;
      for (int64_t column = 0; column < width; ++column) row[column] += part[column];
    }
  });
}

template <typename T, typename Context>
void AccumulateProductGradientKernel(const Context& dev_ctx,
                                     const paddle::optional<DenseTensor>& earlier,
                                     const DenseTensor& x, const DenseTensor& y, int64_t slot,
                                     DenseTensor* rest) {
  const int64_t rows = rest->dims()[0];
  const int64_t columns = rest->dims()[1];
  AddPart<T>(dev_ctx, earlier, slot, rest, [&](T* sum, bool is_blank) {
    if (x.numel() == 0 || y.numel() == 0) {
      if (is_blank) std::fill_n(sum, rows * columns, T{0});
      return;
    }
    cpu::RequireProducts();
    cpu::Multiply<T>(cpu::Machine{}.threads, {rows, columns, x.numel() / rows},
                     {x.data<T>(), rows, true}, {y.data<T>(), columns}, sum, columns, 1,
                     is_blank ? 0 : 1);
  });
}

PADDLE_EXT_INSTANTIATE(AccumulateEmbeddingGradientKernel);
PADDLE_EXT_INSTANTIATE(AccumulateProductGradientKernel);

}  // namespace ext_ops
