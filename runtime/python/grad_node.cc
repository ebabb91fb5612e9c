#include "runtime/python/grad_node.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "paddle/phi/api/include/api.h"
#include "paddle/phi/core/dense_tensor.h"
#include "runtime/op/guard.h"
#include "runtime/op/meta.h"
#include "runtime/python/bindings.h"
#include "runtime/python/paddle_autograd.h"

namespace paddle_ext::python {
namespace {

// These two are never released, as statics outlive the interpreter.
py::handle StopGradientName() {
  static const py::handle name = PyUnicode_InternFromString("stop_gradient");
  return name;
}

bool IsGradEnabled() {
  static py::handle ask;
  if (!ask) {
    const py::module_ paddle = py::module_::import("paddle");
    // The builtin behind the public function, which Paddle 2 lacks.
    const py::object core = paddle.attr("base").attr("core");
    ask = py::getattr(core, "_has_grad", paddle.attr("is_grad_enabled")).release();
  }
  return ask().ptr() == Py_True;
}

template <typename Handles>
bool NeedsGradient(const Handles& tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](py::handle tensor) { return !tensor.is_none() && !StopsGradient(tensor); });
}

paddle::small_vector<py::handle, 4> ItemsOf(py::handle value) {
  if (value.is_none()) return {};
  if (!PyList_Check(value.ptr())) return {value};
  PyObject** items = PySequence_Fast_ITEMS(value.ptr());
  return {items, items + PyList_GET_SIZE(value.ptr())};
}

bool CanHaveGradient(phi::DataType dtype) {
  using phi::DataType;
#ifndef PADDLE_EXT_PADDLE2
  if (dtype == DataType::FLOAT8_E4M3FN || dtype == DataType::FLOAT8_E5M2) return true;
#endif
  return dtype == DataType::FLOAT32 || dtype == DataType::FLOAT64 || dtype == DataType::FLOAT16 ||
         dtype == DataType::BFLOAT16 || dtype == DataType::COMPLEX64 ||
         dtype == DataType::COMPLEX128;
}

// Other memory, but the same place in the graph.
paddle::Tensor CopyOfValues(const paddle::Tensor& tensor) {
  paddle::Tensor copy = tensor;
  copy.set_impl(paddle::experimental::assign(tensor).impl());
  return copy;
}

}  // namespace

// Paddle's slots hold one tensor each, so a list takes several.
class GradNode final : public egr::GradNodeBase {
 public:
  GradNode(const OpDef& op, size_t outputs, size_t gradients,
           std::vector<phi::Attribute> attributes)
      : GradNodeBase(outputs, gradients),
        op_(op),
        attributes_(std::move(attributes)),
        saved_(op.backward.sources.size()) {}

  void Connect(const Slots<py::handle>& inputs);
  friend void FinishRecording(const std::shared_ptr<GradNode>& node, const py::list& outputs);

  egr::TensorSlots operator()(egr::TensorSlots& gradients, bool create_graph,
                              bool /*is_new_grad*/) override {
    const egr::TensorSlots hooked = ApplyGradientHooks(gradients);
    const py::gil_scoped_acquire gil;
    return Guarded(*op_.backward.op, [&] { return Run(hooked, create_graph && IsGradEnabled()); });
  }
  void ClearTensorWrappers() override {
    for (auto& tensors : saved_) {
      released_ |= !tensors.empty();
      tensors.clear();
    }
  }
  std::shared_ptr<GradNodeBase> Copy() const override { return std::make_shared<GradNode>(*this); }
  std::string name() override { return op_.backward.op->type; }

 private:
  struct Output {
    int index;  // among the op's
    phi::DDim dims;
    phi::DataType dtype;
    phi::Place place;
  };

  egr::TensorSlots Run(const egr::TensorSlots& gradients, bool record);
  py::object Operand(size_t position, const egr::TensorSlots& gradients);
  void RequireFit(const paddle::Tensor& gradient, const Output& output) const;
  std::vector<phi::Attribute> BackwardAttributes() const;

  const OpDef& op_;
  std::vector<phi::Attribute> attributes_;
  Slots<egr::TensorWrapper> saved_;          // for each input of the backward op
  paddle::small_vector<size_t, 4> counts_;   // of the tensors in each of its outputs
  std::vector<bool> wanted_;                 // for each of those
  paddle::small_vector<Output, 1> outputs_;  // for each slot that a gradient comes in by
  bool released_ = false;
};

void GradNode::Connect(const Slots<py::handle>& inputs) {
  const BackwardDef& backward = op_.backward;
  size_t slot = 0;
  for (const int input : backward.gradient_of) {
    counts_.push_back(inputs[input].size());
    wanted_.push_back(NeedsGradient(inputs[input]));
    for (const py::handle tensor : inputs[input]) SetGradOutMeta(TensorOf(tensor), slot++);
  }
  for (size_t position = 0; position < saved_.size(); ++position) {
    const Source& source = backward.sources[position];
    if (source.kind != Source::kInput) continue;
    const bool only_meta = backward.op->inputs[position].Is(kNoNeedBuffer);
    const bool copy = !only_meta && op_.Updates(source.index);
    for (const py::handle tensor : inputs[source.index]) {
      if (copy) {
        saved_[position].emplace_back(CopyOfValues(TensorOf(tensor)), only_meta);
      } else {
        saved_[position].emplace_back(TensorOf(tensor), only_meta);
      }
    }
  }
}

void FinishRecording(const std::shared_ptr<GradNode>& node, const py::list& outputs) {
  const BackwardDef& backward = node->op_.backward;
  for (size_t index = 0; index < outputs.size(); ++index) {
    for (const py::handle object : ItemsOf(outputs[index])) {
      paddle::Tensor& tensor = TensorOf(object);
      const size_t slot = node->outputs_.size();
      const auto& dense = static_cast<const phi::DenseTensor&>(*tensor.impl());
      const phi::Place place = dense.IsInitialized() ? dense.place() : phi::CPUPlace();
      node->outputs_.push_back({static_cast<int>(index), dense.dims(), dense.dtype(), place});
      if (!CanHaveGradient(dense.dtype())) continue;
      egr::AutogradMeta* meta = egr::EagerUtils::autograd_meta(&tensor);
      py::setattr(object, StopGradientName(), Py_False);
      egr::EagerUtils::SetOutRankWithSlot(meta, slot);
      egr::EagerUtils::SetHistory(meta, node);
      node->SetGradInMeta(tensor, slot);
    }
  }
  for (size_t position = 0; position < node->saved_.size(); ++position) {
    const Source& source = backward.sources[position];
    if (source.kind != Source::kOutput) continue;
    for (const py::handle tensor : ItemsOf(outputs[source.index])) {
      node->saved_[position].emplace_back(TensorOf(tensor),
                                          backward.op->inputs[position].Is(kNoNeedBuffer));
    }
  }
}

py::object GradNode::Operand(size_t position, const egr::TensorSlots& gradients) {
  const Source& source = op_.backward.sources[position];
  const SlotDef& def = op_.backward.op->inputs[position];
  std::vector<paddle::Tensor> tensors;
  for (egr::TensorWrapper& saved : saved_[position]) tensors.push_back(saved.recover());
  for (size_t slot = 0; source.kind == Source::kOutputGrad && slot < outputs_.size(); ++slot) {
    const Output& output = outputs_[slot];
    if (output.index != source.index) continue;
    if (!gradients[slot].empty() && gradients[slot][0].impl() &&
        (gradients[slot][0].initialized() || !gradients[slot][0].is_dense_tensor())) {
      RequireFit(gradients[slot][0], output);
      tensors.push_back(gradients[slot][0]);
    } else if (def.Is(kList) || !def.Is(kOptional)) {
      tensors.push_back(paddle::experimental::full(common::vectorize(output.dims), 0, output.dtype,
                                                   output.place));
    }
  }
  return WriteOutput(def, tensors.size(), [&](size_t i) { return ObjectOf(tensors[i]); });
}

// Paddle checks neither what paddle.grad is given nor what a hook returns, and kernels trust it.
void GradNode::RequireFit(const paddle::Tensor& gradient, const Output& output) const {
  if (!gradient.is_dense_tensor()) return;  // which the call refuses
  const char* name = op_.outputs[output.index].name;
  // Paddle's ops are lax about the axes of a single element, and of none.
  const bool is_trivial = gradient.numel() <= 1 && gradient.numel() == common::product(output.dims);
  if (gradient.dims() != output.dims && !is_trivial) {
    Fail("the gradient of ", name, " has shape ", meta::Show(gradient.dims()), ", but must be ",
         meta::Show(output.dims));
  }
  if (gradient.dtype() != output.dtype) {
    Fail<TypeError>("the gradient of ", name, " has dtype ", meta::Show(gradient.dtype()),
                    ", but must be ", meta::Show(output.dtype));
  }
}

std::vector<phi::Attribute> GradNode::BackwardAttributes() const {
  std::vector<phi::Attribute> values;
  for (const AttrDef& wanted : op_.backward.op->attributes) {
    for (size_t i = 0; i < attributes_.size(); ++i) {
      if (std::strcmp(op_.attributes[i].name, wanted.name) == 0) values.push_back(attributes_[i]);
    }
  }
  return values;
}

egr::TensorSlots GradNode::Run(const egr::TensorSlots& gradients, bool record) {
  const OpDef& backward = *op_.backward.op;
  if (released_) {
    Fail("an earlier backward pass freed the tensors that it needs; give that retain_graph=True");
  }
  const py::tuple operands(saved_.size());
  for (size_t position = 0; position < saved_.size(); ++position) {
    const py::object operand = Operand(position, gradients);
    operands[position] = operand;
    if (record && backward.backward.op == nullptr && NeedsGradient(ItemsOf(operand))) {
      Fail(op_.name, " has no second derivative; use create_graph=False");
    }
  }
  const py::list results = RunOnTensors(backward, operands, BackwardAttributes(), wanted_, record);

  egr::TensorSlots computed;
  for (size_t index = 0; index < counts_.size(); ++index) {
    const auto items = ItemsOf(results[index]);
    for (size_t i = 0; i < counts_[index]; ++i) {
      computed.emplace_back(1, i < items.size() ? TensorOf(items[i]) : paddle::Tensor());
    }
  }
  return computed;
}

std::shared_ptr<GradNode> StartRecording(const Call& call, const Slots<py::handle>& inputs) {
  const OpDef& op = call.op;
  const std::vector<int>& differentiable = op.backward.gradient_of;
  const auto needs_gradient = [&](int input) { return NeedsGradient(inputs[input]); };
  if (std::none_of(differentiable.begin(), differentiable.end(), needs_gradient)) return nullptr;
  if (!IsGradEnabled()) return nullptr;

  size_t gradients_out = 0;
  for (const int input : differentiable) gradients_out += inputs[input].size();
  size_t gradients_in = 0;
  for (size_t index = 0; index < call.outputs.size(); ++index) {
    gradients_in += call.outputs[index].size();
    if (!op.outputs[index].Is(kInPlace)) continue;
    for (const py::handle object : inputs[op.outputs[index].source]) {
      paddle::Tensor& tensor = TensorOf(object);
      egr::EagerUtils::CheckInplace(tensor, egr::EagerUtils::autograd_meta(&tensor), true);
    }
  }
  auto node = std::make_shared<GradNode>(op, gradients_in, gradients_out, call.attributes);
  node->Connect(inputs);
  return node;
}

bool StopsGradient(py::handle tensor) { return tensor.attr(StopGradientName()).ptr() == Py_True; }

}  // namespace paddle_ext::python
