#include <memory>
#include <mutex>

#include "generated/ops.h"
#include "paddle/phi/api/include/api.h"
#include "runtime/op/from_python.h"

namespace ext_ops {

template <typename T, typename Context>
void AccumulateGradientKernel(const Context& dev_ctx, const phi::DenseTensor& gradient,
                              int64_t slot, phi::DenseTensor* rest) {
  paddle_ext::TensorSlots& slots = paddle_ext::TheTensorSlots();
  std::unique_lock lock(slots.mutex);
  const auto found = slots.tensors.extract(slot);
  if (found.empty()) {
    rest->ShareDataWith(gradient);
    return;
  }
  auto& [sum, listener] = found.mapped();
  const paddle::Tensor term(std::make_shared<phi::DenseTensor>(gradient));
  // A scalar stands for a gradient whose parts have been added already.
  const bool adds = sum.defined() && gradient.dims().size() > 0;
  // Declared after `found`, so that an error too unlocks before the listener is destroyed.
  if (const auto held = std::move(lock); adds) paddle::experimental::add_(sum, term);
  if (listener) listener(term);
  // Paddle would replace a tensor that has no memory with zeros of the full size.
  rest->clear();
  rest->Resize(common::make_ddim({}));
  dev_ctx.template Alloc<T>(rest);
}

PADDLE_EXT_INSTANTIATE_BOTH(AccumulateGradientKernel);

}  // namespace ext_ops
