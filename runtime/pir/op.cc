#include "runtime/pir/op.h"

#include <algorithm>
#include <string>

#include "kernels/base/errors.h"
#include "paddle/fluid/pir/dialect/operator/ir/api_builder.h"
#include "paddle/fluid/pir/dialect/operator/ir/op_dialect.h"
#include "paddle/fluid/pir/dialect/operator/utils/utils.h"
#include "paddle/pir/include/core/builtin_op.h"
#include "runtime/abi/paddle_symbols.h"
#include "runtime/pir/attributes.h"
#include "runtime/pir/build.h"
#include "runtime/pir/in_order.h"

namespace paddle_ext {
namespace {

namespace pd = paddle::dialect;
using pir_op::TensorTypes;

// The executor runs independent ops in any order, which differs between ranks, but keeps program
// order among ops with an attribute of this name. Its value names no ring, so none is set up.
constexpr const char* kOrderAttribute = "ring_id";
constexpr int kNoRing = -1;

const char* SlotTypeName(const SlotDef& slot) {
  return slot.Is(kList) ? "pir::VectorType<paddle::dialect::DenseTensorType>"
                        : "paddle::dialect::DenseTensorType";
}

bool HasGradient(const OpDef& op, size_t input) {
  const std::vector<int>& inputs = op.backward.gradient_of;
  return std::find(inputs.begin(), inputs.end(), input) != inputs.end();
}

bool IsPresent(pir::Value value) { return value && value.type(); }

phi::DenseTensorMeta MetaOf(const SlotDef& slot, size_t index, pir::Type type) {
  if (!type || !type.isa<pir::DenseTensorType>()) {
    Fail<TypeError>(slot.Label(index), " has type ", type,
                    ", but only dense tensors are supported, not sparse ones");
  }
  const auto dense = type.dyn_cast<pir::DenseTensorType>();
  return {pd::TransToPhiDataType(dense.dtype()), dense.dims()};
}

void VerifySlot(const SlotDef& slot, pir::Value value) {
  const std::vector<pir::Type> types = TensorTypes(slot, value);
  for (size_t i = 0; i < types.size(); ++i) MetaOf(slot, i, types[i]);
}

Call CallOn(const OpDef& op, const Slots<pir::Type>& inputs,
            const std::vector<phi::Attribute>& attributes) {
  Call call(op);
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    auto& tensors = call.inputs.emplace_back();
    for (const pir::Type& type : inputs[slot]) {
      tensors.push_back(call.NewTensor(MetaOf(op.inputs[slot], tensors.size(), type)));
    }
  }
  call.attributes = attributes;
  return call;
}

std::vector<pir::Type> ResultTypes(Call call, const std::vector<bool>& wanted = {}) {
  const OpDef& op = call.op;
  call.AddOutputs(wanted);
  call.InferMeta();

  pir::IrContext* context = pir::IrContext::Instance();
  std::vector<pir::Type> results(op.outputs.size());
  for (size_t slot = 0; slot < results.size(); ++slot) {
    std::vector<pir::Type> types;
    for (const phi::DenseTensor* tensor : call.outputs[slot]) {
      types.push_back(pir::DenseTensorType::get(context, pd::TransToIrDataType(tensor->dtype()),
                                                tensor->dims()));
    }
    if (types.empty()) continue;
    results[slot] = op.outputs[slot].Is(kList) ? pir::VectorType::get(context, types) : types[0];
  }
  return results;
}

pir::OpInfo FindPirOp(const OpDef& op) {
  const bool in_place = op.out_of_place == nullptr &&
                        std::any_of(op.outputs.begin(), op.outputs.end(),
                                    [](const SlotDef& slot) { return slot.Is(kInPlace); });
  return pir::IrContext::Instance()->GetRegisteredOpInfo("pd_op." + op.type +
                                                         (in_place ? "_" : ""));
}

std::vector<phi::Attribute> ReadAttributes(const OpDef& op, const pir::AttributeMap& attributes) {
  std::vector<phi::Attribute> values;
  values.reserve(op.attributes.size());
  for (const AttrDef& def : op.attributes) values.push_back(pir_op::ReadAttribute(def, attributes));
  return values;
}

}  // namespace

pir::Dialect* OperatorDialect() {
  return pir::IrContext::Instance()->GetOrRegisterDialect<pd::OperatorDialect>();
}

Slots<pir::Value> BuildPirOp(const OpDef& op, const Slots<pir::Value>& inputs,
                             const std::vector<phi::Attribute>& attributes,
                             const std::vector<bool>& wanted) {
  Slots<pir::Type> input_types(inputs.size());
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    for (const pir::Value& value : inputs[slot]) input_types[slot].push_back(value.type());
  }
  pir::OperationArgument argument(FindPirOp(op));
  argument.output_types = ResultTypes(CallOn(op, input_types, attributes), wanted);

  pir::Builder& builder = *pd::ApiBuilder::Instance().GetBuilder();
  for (size_t slot = 0; slot < inputs.size(); ++slot) {
    if (inputs[slot].empty()) {
      argument.AddInput(pir::Value());
    } else if (op.inputs[slot].Is(kList)) {
      argument.AddInput(builder.Build<pir::CombineOp>(inputs[slot]).out());
    } else {
      argument.AddInput(inputs[slot][0]);
    }
  }
  for (size_t i = 0; i < attributes.size(); ++i) {
    argument.AddAttribute(op.attributes[i].name,
                          VisitAttrType(op.attributes[i].type, [&](auto* tag) {
                            using T = Tagged<decltype(tag)>;
                            return pir_op::Attr<T>::Make(paddle::get<T>(attributes[i]));
                          }));
  }
  // Where a gradient has no backward op of its own, Paddle then raises and does not take it as
  // zero.
  if (op.backward.op != nullptr || !wanted.empty()) {
    pir::PassStopGradientsDefaultly(argument);
  } else {
    const std::vector<pir::Attribute> stopped(op.outputs.size(), builder.bool_attr(true));
    argument.AddAttribute(kAttrStopGradients, builder.array_attr(stopped));
  }

  pir::Operation* operation = builder.Build(std::move(argument));
  pir_op::KeepInOrder(op, operation);  // again, now that it is in a block
  Slots<pir::Value> outputs(op.outputs.size());
  for (size_t slot = 0; slot < outputs.size(); ++slot) {
    const SlotDef& def = op.outputs[slot];
    const pir::Value result = operation->result(slot);
    // Backward finds the items of a list through its split.
    if (!IsPresent(result) || (def.Is(kIntermediate) && op.backward.op == nullptr)) continue;
    outputs[slot] = def.Is(kList) ? builder.Build<pir::SplitOp>(result).outputs()
                                  : std::vector<pir::Value>{result};
  }
  return outputs;
}

namespace pir_op {

std::vector<pir::Type> TensorTypes(const SlotDef& slot, pir::Value value) {
  if (!IsPresent(value)) {
    if (!slot.Is(kOptional)) Fail(slot.name, " is missing");
    return {};
  }
  if (slot.Is(kList) != value.type().isa<pir::VectorType>()) {
    Fail<TypeError>(slot.name, slot.Is(kList) ? " must be" : " cannot be", " a list of tensors");
  }
  if (slot.Is(kList)) return value.type().dyn_cast<pir::VectorType>().data();
  return {value.type()};
}

OpInfoTuple Describe(const OpDef& op) {
  // Arguments go by their old-IR slot names, which is all that translate_to_pir needs.
  std::vector<pd::OpInputInfo> inputs;
  std::vector<pd::OpAttributeInfo> attributes;
  std::vector<pd::OpOutputInfo> outputs;
  pd::OpRunTimeInfo run;
  for (const SlotDef& slot : op.inputs) {
    inputs.emplace_back(slot.legacy_name, SlotTypeName(slot), slot.Is(kOptional),
                        slot.Is(kNoNeedBuffer),
                        /*is_mutable_attribute=*/false, HasGradient(op, inputs.size()));
    run.kernel_param.emplace_back(slot.legacy_name);
    if (slot.Is(kSkipTransform)) run.skip_transform_inputs.emplace_back(slot.legacy_name);
  }
  for (const AttrDef& attribute : op.attributes) {
    attributes.emplace_back(attribute.name, TypeName(attribute.type), "");
    run.kernel_param.emplace_back(attribute.name);
  }
  for (const SlotDef& slot : op.outputs) {
    outputs.emplace_back(slot.legacy_name, SlotTypeName(slot), slot.Is(kOptional), false);
    if (slot.Is(kInPlace)) {
      run.inplace.emplace_back(slot.legacy_name, op.inputs[slot.source].legacy_name);
    }
  }
  run.infer_meta_param = run.kernel_param;
  run.infer_meta_func = run.kernel_func = op.type;
  if (op.dtype_input >= 0) run.kernel_key_dtype = {op.inputs[op.dtype_input].legacy_name};
  return {inputs, attributes, outputs, run, op.type};
}

void Verify(const OpDef& op, const pir::Operation& operation) {
  if (operation.num_operands() != op.inputs.size() ||
      operation.num_results() != op.outputs.size()) {
    Fail("expected ", op.inputs.size(), " operands and ", op.outputs.size(), " results, got ",
         operation.num_operands(), " and ", operation.num_results());
  }
  for (size_t i = 0; i < op.inputs.size(); ++i)
    VerifySlot(op.inputs[i], operation.operand_source(i));
  ReadAttributes(op, operation.attributes());
  for (size_t i = 0; i < op.outputs.size(); ++i) VerifySlot(op.outputs[i], operation.result(i));
}

void KeepInOrder(const OpDef& op, pir::Operation* operation) {
  if (!op.collective && !op.random && !op.outputs.empty()) return;
  operation->set_attribute(kOrderAttribute, Attr<int>::Make(kNoRing));
  // That does not order an enclosing `if` or `while`. Failing the mark, only Paddle's flag does.
  operation->set_attribute(kOutsideInOrderAttribute, Attr<bool>::Make(true));
  if (HonourInOrderMarks()) return;
  const pir::Operation* parent = operation->GetParent() ? operation->GetParentOp() : nullptr;
  if (op.collective && parent != nullptr && parent->name() != "builtin.module") {
    paddle_flags::FLAGS_new_executor_sequential_run = true;
  }
}

phi::Attribute ReadAttribute(const AttrDef& def, const pir::AttributeMap& attributes) {
  const auto found = attributes.find(def.name);
  if (found == attributes.end()) Fail("the attribute ", def.name, " is missing");
  return VisitAttrType(def.type, [&](auto* tag) -> phi::Attribute {
    auto value = Attr<Tagged<decltype(tag)>>::Read(found->second);
    if (!value) Fail<TypeError>("the attribute ", def.name, " must be a ", TypeName(def.type));
    return *std::move(value);
  });
}

Call CallOf(const OpDef& op, const std::vector<pir::Value>& operands,
            const pir::AttributeMap& attributes) {
  Slots<pir::Type> inputs;
  for (const SlotDef& slot : op.inputs) {
    inputs.push_back(TensorTypes(slot, operands.at(inputs.size())));
  }
  return CallOn(op, inputs, ReadAttributes(op, attributes));
}

std::vector<pir::Type> InferTypes(const OpDef& op, const std::vector<pir::Value>& operands,
                                  const pir::AttributeMap& attributes) {
  return ResultTypes(CallOf(op, operands, attributes));
}

Slots<pir::Value> BuildBackward(const OpDef& op, const pir::Operation& forward,
                                const Slots<pir::Value>& inputs, const Slots<pir::Value>& outputs,
                                const Slots<pir::Value>& output_grads,
                                const Slots<bool>& stop_gradients) {
  const BackwardDef& backward = op.backward;
  Slots<pir::Value> operands;
  for (const Source& source : backward.sources) {
    const Slots<pir::Value>& side = source.kind == Source::kInput    ? inputs
                                    : source.kind == Source::kOutput ? outputs
                                                                     : output_grads;
    std::vector<pir::Value> values = side.at(source.index);
    if (std::none_of(values.begin(), values.end(), IsPresent)) values.clear();
    operands.push_back(std::move(values));
  }
  // Paddle lists the inputs that can have a gradient in their own order.
  const std::vector<int>& of = backward.gradient_of;
  std::vector<bool> wanted;
  for (const int input : of) {
    const auto& stopped = stop_gradients.at(
        std::count_if(of.begin(), of.end(), [&](int other) { return other < input; }));
    wanted.push_back(std::find(stopped.begin(), stopped.end(), false) != stopped.end());
  }
  const Slots<pir::Value> computed = BuildPirOp(
      *backward.op, operands, ReadAttributes(*backward.op, forward.attributes()), wanted);

  // One entry for each input that can have a gradient, with null where none is wanted.
  Slots<pir::Value> gradients;
  for (size_t input = 0; input < op.inputs.size(); ++input) {
    if (!HasGradient(op, input)) continue;
    const std::vector<bool>& stopped = stop_gradients.at(gradients.size());
    auto& values =
        gradients.emplace_back(computed[std::find(of.begin(), of.end(), input) - of.begin()]);
    values.resize(stopped.size());
    for (size_t i = 0; i < values.size(); ++i) {
      if (stopped[i]) values[i] = pir::Value();
    }
  }
  return gradients;
}

}  // namespace pir_op
}  // namespace paddle_ext
