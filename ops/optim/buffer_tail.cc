#include "generated/ops.h"

namespace ext_ops {

template <typename T, typename Context>
void BufferTailKernel(const Context& /*dev_ctx*/, const phi::DenseTensor& buffer, int64_t size,
                      phi::DenseTensor* tail) {
  tail->ShareDataWith(buffer).Resize({size});
  tail->set_offset(buffer.offset() + (buffer.numel() - size) * sizeof(T));
}

PADDLE_EXT_INSTANTIATE_BOTH(BufferTailKernel);

}  // namespace ext_ops
