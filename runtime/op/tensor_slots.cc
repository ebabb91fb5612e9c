#include "runtime/op/tensor_slots.h"

namespace paddle_ext {

TensorSlots& TheTensorSlots() {
  static auto* const slots = new TensorSlots;  // statics outlive Paddle's allocators
  return *slots;
}

}  // namespace paddle_ext
