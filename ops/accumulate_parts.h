// Parts of a weight's gradient that go straight into its `grad`, with no temporary of that size.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>

#include "generated/ops.h"
#include "kernels/base/errors.h"
#include "kernels/cpu/machine.h"
#include "runtime/device/tensors.h"
#include "runtime/op/from_python.h"

namespace ext_ops {

// Calls add(sum, is_blank) with the elements of the slot's tensor, or else with those of `rest`.
// Blank ones have no values yet.
template <typename T, typename Context, typename Add>
void AddPart(const Context& dev_ctx, const paddle::optional<phi::DenseTensor>& earlier,
             int64_t slot, phi::DenseTensor* rest, const Add& add) {
  paddle_ext::TensorSlots& slots = paddle_ext::TheTensorSlots();
  const std::scoped_lock lock(slots.mutex);
  const auto found = slots.tensors.extract(slot);
  if (found.empty()) {
    if (earlier && earlier->dims() != rest->dims()) paddle_ext::Fail("earlier has another shape");
    T* sum = dev_ctx.template Alloc<T>(rest);
    paddle_ext::cpu::PreferHugePages(sum, paddle_ext::BytesOf(*rest));
    if (earlier && earlier->numel() > 0) std::copy_n(earlier->data<T>(), rest->numel(), sum);
    add(sum, !earlier);
    return;
  }
  const auto sum = std::dynamic_pointer_cast<phi::DenseTensor>(found.mapped().tensor.impl());
  if (!sum || sum->dims() != rest->dims() || !sum->meta().is_contiguous()) {
    paddle_ext::Fail("the weight's grad must be contiguous, and have the weight's shape");
  }
  add(sum->template data<T>(), false);
  // As in accumulate_gradient.
  rest->clear();
  rest->Resize(common::make_ddim({}));
  dev_ctx.template Alloc<T>(rest);
}

}  // namespace ext_ops
