// Parts of a weight's gradient that go straight into its `grad`, with no temporary of that size.
#include <algorithm>
#include <memory>
#include <mutex>

#include "generated/ops.h"
#include "kernels/base/errors.h"
#include "kernels/cpu/machine.h"
#include "kernels/cpu/product/product.h"
#include "runtime/device/tensors.h"
#include "runtime/op/from_python.h"

namespace ext_ops {

namespace cpu = paddle_ext::cpu;
using phi::DenseTensor;

namespace {

// Calls add(sum, is_blank) with the elements of the slot's tensor, or else with those of `rest`.
// Blank ones have no values yet.
template <typename T, typename Context, typename Add>
void AddPart(const Context& dev_ctx, const paddle::optional<DenseTensor>& earlier, int64_t slot,
             DenseTensor* rest, const Add& add) {
  paddle_ext::TensorSlots& slots = paddle_ext::TheTensorSlots();
  const std::scoped_lock lock(slots.mutex);
  const auto found = slots.tensors.extract(slot);
  if (found.empty()) {
    if (earlier && earlier->dims() != rest->dims()) paddle_ext::Fail("earlier has another shape");
    T* sum = dev_ctx.template Alloc<T>(rest);
    cpu::PreferHugePages(sum, paddle_ext::BytesOf(*rest));
    if (earlier && earlier->numel() > 0) std::copy_n(earlier->data<T>(), rest->numel(), sum);
    add(sum, !earlier);
    return;
  }
  const auto sum = std::dynamic_pointer_cast<DenseTensor>(found.mapped().tensor.impl());
  if (!sum || sum->dims() != rest->dims() || !sum->meta().is_contiguous()) {
    paddle_ext::Fail("the weight's grad must be contiguous, and have the weight's shape");
  }
  add(sum->template data<T>(), false);
  // As in accumulate_gradient.
  rest->clear();
  rest->Resize(common::make_ddim({}));
  dev_ctx.template Alloc<T>(rest);
}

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
