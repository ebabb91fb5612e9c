// Turns the usual mistakes of a hand-written kernel into errors that name the tensor and the cure.
#pragma once

#include <string>

#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/kernel_context.h"
#include "paddle/utils/small_vector.h"
#include "runtime/op/op_def.h"

namespace paddle_ext {

// Calls visit(slot, index in the slot, tensor) for each output that is present.
template <typename Visitor>
void ForEachOutput(const OpDef& op, phi::KernelContext* context, const Visitor& visit) {
  for (size_t slot = 0; slot < op.outputs.size(); ++slot) {
    const auto [begin, end] = context->OutputRangeAt(slot);
    for (int i = begin; i < end; ++i) {
      // NOLINTNEXTLINE(misc-const-correctness): some visitors allocate it
      auto* tensor = context->MutableOutputAt<phi::DenseTensor>(i);
      if (tensor != nullptr) visit(op.outputs[slot], i - begin, tensor);
    }
  }
}

// It lasts for one run of a kernel, from just after InferMeta.
class KernelChecks {
 public:
  KernelChecks(const OpDef& op, phi::KernelContext* context);
  ~KernelChecks();
  KernelChecks(const KernelChecks&) = delete;
  KernelChecks& operator=(const KernelChecks&) = delete;

  // The op whose kernel this thread is in, or null.
  static const OpDef* Running();

  // After the kernel. An empty output that it has left alone is allocated here.
  void RequireOutputs() const;
  // Given an error of Paddle's from the kernel, throws a clearer one if it knows the cause.
  void Explain(const std::string& error) const;

 private:
  void ExplainDtype(const std::string& error) const;

  const OpDef& op_;
  phi::KernelContext* context_;
  const OpDef* enclosing_;
  paddle::small_vector<phi::DataType, 16> dtypes_;  // InferMeta's, of the outputs that are new
};

}  // namespace paddle_ext
