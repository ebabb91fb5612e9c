// Runs an op's InferMeta and kernel on dense tensors. Every mode goes through here.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "paddle/phi/common/place.h"  // attribute.h needs it, and does not include it
#include "paddle/phi/core/attribute.h"
#include "paddle/phi/core/dense_tensor.h"
#include "runtime/op/op_def.h"

namespace paddle_ext {

// What a kernel takes for a stored attribute. attributes.cc says why the two differ.
phi::Attribute Decode(const AttrDef& def, const phi::Attribute& stored);

struct Call {
  explicit Call(const OpDef& def) : op(def) {}

  // A tensor with no data, which lives as long as the call.
  phi::DenseTensor* NewTensor(const phi::DenseTensorMeta& meta = {});
  // Fills `outputs` from `inputs`: an in-place output is its input, and the others are new.
  // One that is kIfWanted is left out where `wanted` says false.
  void AddOutputs(const std::vector<bool>& wanted = {});
  // Sets the outputs' shapes and dtypes, and drops the optional ones that got none.
  void InferMeta() { InferMetaOf(inputs, /*is_runtime=*/false); }
  // InferMeta, then the kernel.
  void Run(phi::DeviceContext* device);
  // The device that the op's Place attribute asks for, if any.
  std::optional<phi::Place> RequestedPlace() const;

  const OpDef& op;
  Slots<phi::DenseTensor*> inputs;
  std::vector<phi::Attribute> attributes;  // as graphs store them
  Slots<phi::DenseTensor*> outputs;
  // An executor reuses a tensor's memory without regard to views, so there a view is a copy.
  bool copies_views = false;

 private:
  void InferMetaOf(const Slots<phi::DenseTensor*>& metas, bool is_runtime);
  void InferInPlaceForm(const Slots<phi::DenseTensor*>& metas, bool is_runtime);
  const KernelDef& ChooseKernel(const Slots<phi::DenseTensor*>& metas, bool on_gpu) const;
  void FillView(size_t slot, const phi::DeviceContext& device);

  std::vector<std::unique_ptr<phi::DenseTensor>> owned_;
};

// Whether PIR's executor can choose the op's kernel and call it and InferMeta by itself. For any
// other op it calls a kernel that does all of this, as the old IR does.
bool IsDirect(const OpDef& op);

// What PIR's executor calls before the kernel.
void RunInferMeta(const OpDef& called, phi::InferMetaContext* context);

// Only the kernel and the checks of what it did, on a context that is complete.
void RunKernel(const OpDef& op, const KernelDef& kernel, phi::KernelContext* context);

// Runs a GPU kernel with its `host` inputs on the host. PIR keeps every parameter on the device,
// and its own copies would wait for the stream at every run and lose what is changed in place.
//
// An input that is only read moves to the host for good, so only the first run waits. One that is
// updated goes there and back each time.
void RunWithHostInputs(const OpDef& op, const KernelDef& kernel, phi::KernelContext* context);

// Throws unless an input with data is where the op's kernel for `place` reads it.
void RequirePlace(const SlotDef& slot, size_t index, const phi::DenseTensor& tensor,
                  const phi::Place& place);

}  // namespace paddle_ext
