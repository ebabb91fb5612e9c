// Runs an op's InferMeta and kernel on dense tensors. Every mode goes through here.
#pragma once

#include <memory>
#include <vector>

#include "paddle/phi/common/place.h"  // attribute.h needs it, and does not include it
#include "paddle/phi/core/attribute.h"
#include "paddle/phi/core/dense_tensor.h"
#include "runtime/op_def.h"

namespace paddle_ext {

struct Call {
  explicit Call(const OpDef& def) : op(def) {}

  // A tensor with no data, which lives as long as the call.
  phi::DenseTensor* NewTensor(const phi::DenseTensorMeta& meta = {});
  // Fills `outputs` from `inputs`: an in-place output is its input, and the others are new.
  // One that is kIfWanted is left out where `wanted` says false.
  void AddOutputs(const std::vector<bool>& wanted = {});
  // Sets the outputs' shapes and dtypes, and drops the optional ones that got none.
  void InferMeta() { InferMetaOf(inputs); }
  // InferMeta, then the kernel.
  void Run(phi::DeviceContext* device);

  const OpDef& op;
  Slots<phi::DenseTensor*> inputs;
  std::vector<phi::Attribute> attributes;
  Slots<phi::DenseTensor*> outputs;

 private:
  void InferMetaOf(const Slots<phi::DenseTensor*>& metas);

  std::vector<std::unique_ptr<phi::DenseTensor>> owned_;
};

// The op's InferMeta, after checking that it has a kernel for the dtype.
void RunInferMeta(const OpDef& op, phi::InferMetaContext* context);

// Throws unless an input with data is where the op's kernel for `place` reads it.
void RequirePlace(const SlotDef& slot, size_t index, const phi::DenseTensor& tensor,
                  const phi::Place& place);

// Puts the op's kernels in phi's registry, where both executors find them.
void RegisterKernels(const OpDef& op);

}  // namespace paddle_ext
