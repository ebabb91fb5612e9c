#include <algorithm>
#include <memory>
#include <vector>

#include "paddle/phi/api/include/tensor.h"
#include "runtime/device/places.h"
#include "runtime/device/tensors.h"
#include "runtime/op/call.h"
#include "runtime/python/bindings.h"
#include "runtime/python/grad_node.h"
#include "runtime/python/paddle_autograd.h"

namespace paddle_ext::python {
namespace {

// A kernel that sweeps memory leaves every tensor's small objects out of the cache. Asking for a
// whole list's at once overlaps the misses, which otherwise take as long as a small step's kernel.
template <typename T>
void Prefetch(const T* object) {
  for (size_t at = 0; at < sizeof(T); at += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(object) + at, /*rw=*/0, /*locality=*/2);
  }
}

// Null for an item that is None where that stands for an unallocated tensor.
std::vector<paddle::Tensor*> ReadTensors(const SlotDef& def,
                                         const std::vector<py::handle>& objects) {
  for (const py::handle object : objects) Prefetch(object.ptr());
  std::vector<paddle::Tensor*> tensors(objects.size());
  for (size_t i = 0; i < objects.size(); ++i) {
    if (objects[i].is_none() && def.Is(kList) && def.Is(kSkipTransform)) continue;
    if (!paddle::pybind::PyCheckTensor(objects[i].ptr())) {
      Fail<TypeError>(def.Label(i), " must be a Tensor, got ", Describe(objects[i]));
    }
    tensors[i] = &TensorOf(objects[i]);
  }
  return tensors;
}

void ReplaceByGradients(const std::vector<py::handle>& objects,
                        std::vector<paddle::Tensor*>* list) {
  auto& tensors = *list;
  for (const paddle::Tensor* tensor : tensors) {
    if (tensor != nullptr) Prefetch(tensor->get_autograd_meta());
  }
  for (paddle::Tensor*& tensor : tensors) {
    if (tensor != nullptr) Prefetch(tensor = egr::EagerUtils::mutable_grad(*tensor));
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i] == nullptr) continue;
    if (!tensors[i]->impl() || StopsGradient(objects[i])) tensors[i] = nullptr;
  }
}

class EagerCall {
 public:
  EagerCall(const OpDef& op, const py::tuple& inputs, std::vector<phi::Attribute> attributes)
      : call_(op) {
    call_.attributes = std::move(attributes);
    call_.inputs.reserve(op.inputs.size());
    objects_.reserve(op.inputs.size());
    for (size_t slot = 0; slot < op.inputs.size(); ++slot) AddInput(slot, inputs[slot]);
    context_ = ContextAt(ChoosePlace());
    for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
      auto& dense = call_.inputs[slot];
      for (size_t i = 0; i < dense.size(); ++i) dense[i] = Prepare(slot, i, dense[i]);
    }
  }

  // One entry for each output. Intermediate ones are None unless autograd needs them.
  py::list Run(bool may_record, const std::vector<bool>& wanted = {}) {
    const OpDef& op = call_.op;
    call_.AddOutputs(wanted);
    const auto recording = may_record ? StartRecording(call_, objects_) : nullptr;
    {
      const py::gil_scoped_release release;
      call_.Run(context_);
    }
    py::list outputs(op.outputs.size());
    for (size_t slot = 0; slot < op.outputs.size(); ++slot) {
      if (op.outputs[slot].Is(kInPlace)) MarkChanged(op.outputs[slot].source);
      outputs[slot] = recording || !op.outputs[slot].Is(kIntermediate) ? Output(slot) : py::none();
    }
    if (recording) FinishRecording(recording, outputs);
    return outputs;
  }

 private:
  // So that a gradient that needs the old values is refused.
  void MarkChanged(size_t slot) {
    for (const py::handle object : objects_[slot]) {
      if (!object.is_none()) TensorOf(object).bump_inplace_version();
    }
  }

  py::object Output(size_t slot) const {
    const SlotDef& def = call_.op.outputs[slot];
    return WriteOutput(def, call_.outputs[slot].size(), [&](size_t i) {
      if (def.Is(kInPlace) && !objects_[def.source][i].is_none()) {
        return py::reinterpret_borrow<py::object>(objects_[def.source][i]);
      }
      return ObjectOf(paddle::Tensor(std::make_shared<phi::DenseTensor>(*call_.outputs[slot][i])));
    });
  }

  void AddInput(size_t slot, const py::object& value) {
    const SlotDef& def = call_.op.inputs[slot];
    const bool of_gradients = def.Is(kList) && py::isinstance<GradientsOf>(value);
    auto& objects = objects_.emplace_back(
        ReadInput(def, of_gradients ? value.cast<const GradientsOf&>().tensors : value));
    std::vector<paddle::Tensor*> tensors = ReadTensors(def, objects);
    if (of_gradients) {
      ReplaceByGradients(objects, &tensors);
      std::fill(objects.begin(), objects.end(), Py_None);
    }
    for (const paddle::Tensor* tensor : tensors) {
      if (tensor != nullptr) Prefetch(static_cast<phi::DenseTensor*>(tensor->impl().get()));
    }
    auto& dense = call_.inputs.emplace_back(tensors.size());
    for (size_t i = 0; i < dense.size(); ++i) {
      dense[i] = tensors[i] != nullptr ? DenseOf(def, i, tensors[i]) : call_.NewTensor();
      Prefetch(dense[i]->Holder().get());
    }
  }

  // That of the input that picks the kernel.
  phi::Place ChoosePlace() const {
    if (const auto requested = call_.RequestedPlace()) return *requested;
    if (call_.op.dtype_input < 0) return phi::CPUPlace();
    const auto& tensors = call_.inputs[call_.op.dtype_input];
    if (tensors.empty() || !tensors[0]->IsInitialized() || call_.op.gpu_kernels.empty()) {
      return phi::CPUPlace();
    }
    const phi::Place& place = tensors[0]->Holder()->place();
    return IsGpu(place) ? place : phi::CPUPlace();
  }

  static phi::DenseTensor* DenseOf(const SlotDef& def, size_t index, paddle::Tensor* tensor) {
    if (!tensor->impl()) tensor->set_impl(std::make_shared<phi::DenseTensor>());
    if (!tensor->is_dense_tensor()) {
      Fail<TypeError>(def.Label(index), " is a ", tensor->impl()->type_info().name(),
                      ", but only dense tensors are supported, not sparse ones");
    }
    return static_cast<phi::DenseTensor*>(tensor->impl().get());
  }

  // What the kernel gets: the tensor itself, or a contiguous copy.
  phi::DenseTensor* Prepare(size_t slot, size_t index, phi::DenseTensor* dense) {
    const SlotDef& def = call_.op.inputs[slot];
    RequirePlace(def, index, *dense, context_->GetPlace());
    if (def.Is(kSkipTransform)) return dense;
    if (def.Is(kNoNeedBuffer) && !dense->initialized()) return dense;
    if (!dense->IsInitialized()) Fail(def.Label(index), " has no data");
    if (dense->meta().is_contiguous()) return dense;
    if (call_.op.Updates(slot)) {
      Fail(def.Label(index), " is updated in place, so it must be contiguous");
    }
    return &(*call_.NewTensor() = Contiguous(*dense));
  }

  Call call_;
  phi::DeviceContext* context_ = nullptr;
  Slots<py::handle> objects_;  // None where the caller holds no object for the tensor
};

}  // namespace

std::vector<size_t> GradientsAway(const py::list& tensors, const py::list& homes) {
  std::vector<size_t> away;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const paddle::Tensor* grad = egr::EagerUtils::mutable_grad(TensorOf(tensors[i]));
    if (grad == nullptr || !grad->initialized()) continue;
    const py::handle home = homes[i];
    if (home.is_none() || !grad->is_dense_tensor() || grad->data() != TensorOf(home).data()) {
      away.push_back(i);
    }
  }
  return away;
}

py::list RunEager(const OpDef& op, const py::tuple& inputs, const py::tuple& attributes) {
  py::list outputs = EagerCall(op, inputs, ReadAttributes(op, attributes)).Run(true);
  for (auto slot = static_cast<Py_ssize_t>(op.outputs.size()); slot-- > 0;) {
    if (op.outputs[slot].Is(kIntermediate)) PyList_SetSlice(outputs.ptr(), slot, slot + 1, nullptr);
  }
  return outputs;
}

py::list RunOnTensors(const OpDef& op, const py::tuple& inputs,
                      std::vector<phi::Attribute> attributes, const std::vector<bool>& wanted,
                      bool may_record) {
  return EagerCall(op, inputs, std::move(attributes)).Run(may_record, wanted);
}

}  // namespace paddle_ext::python
