// The parts of dygraph's autograd that a node needs. Paddle exports them but ships no header, so
// the two classes are declared with their virtual functions in order and their members as spare
// room. Only Paddle's own code touches those, and RequireSameLayouts checks both at import.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "paddle/phi/api/include/tensor.h"
#include "paddle/utils/small_vector.h"

namespace egr {

class AutogradMeta;
using TensorSlots = paddle::small_vector<std::vector<paddle::Tensor>, 15>;

// NOLINTBEGIN(*-use-equals-default): they are defined in Paddle
class GradNodeBase {
 public:
  GradNodeBase(size_t gradients_in, size_t gradients_out);
  GradNodeBase(const GradNodeBase& other);
  GradNodeBase& operator=(const GradNodeBase&) = delete;
  virtual ~GradNodeBase();

  virtual TensorSlots operator()(TensorSlots& gradients, bool create_graph, bool is_new_grad) = 0;
  virtual void ClearTensorWrappers() = 0;
  virtual std::shared_ptr<GradNodeBase> Copy() const = 0;
  virtual std::string name();

  void SetGradInMeta(const paddle::Tensor& output, size_t slot);
  void SetGradOutMeta(const paddle::Tensor& input, size_t slot);
  TensorSlots ApplyGradientHooks(const TensorSlots& gradients);

 private:
  std::array<std::byte, 2048> members_;
};

// A saved tensor. It holds its history weakly, notices a change in place, and honours
// paddle.autograd.saved_tensors_hooks.
class TensorWrapper {
 public:
  TensorWrapper(const paddle::Tensor& tensor, bool no_need_buffer);
  TensorWrapper(const TensorWrapper& other);
  TensorWrapper& operator=(const TensorWrapper&) = delete;
  ~TensorWrapper();

  paddle::Tensor recover();

 private:
  alignas(void*) std::array<std::byte, 384> members_;
};
// NOLINTEND(*-use-equals-default)

namespace EagerUtils {  // a class in Paddle, which links the same
AutogradMeta* autograd_meta(paddle::Tensor* tensor);
paddle::Tensor* mutable_grad(const paddle::Tensor& tensor);
void SetOutRankWithSlot(AutogradMeta* meta, size_t slot);
void SetHistory(AutogradMeta* meta, const std::shared_ptr<GradNodeBase>& node);
void CheckInplace(const paddle::Tensor& tensor, const AutogradMeta* meta, bool needs_gradient);
}  // namespace EagerUtils

}  // namespace egr
