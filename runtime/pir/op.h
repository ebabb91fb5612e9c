// The base of the generated PIR op classes.
#pragma once

#include <vector>

#include "paddle/fluid/pir/dialect/operator/interface/infermeta.h"
#include "paddle/fluid/pir/dialect/operator/interface/op_yaml_info.h"
#include "paddle/fluid/pir/dialect/operator/interface/vjp.h"
#include "paddle/fluid/pir/dialect/operator/trait/forward_only.h"
#include "paddle/fluid/pir/dialect/operator/trait/inplace.h"
#include "paddle/pir/include/core/dialect.h"
#include "paddle/pir/include/core/op_trait.h"
#include "paddle/pir/include/dialect/shape/interface/infer_symbolic_shape/infer_symbolic_shape.h"
#include "runtime/op/call.h"
#include "runtime/op/guard.h"

namespace paddle_ext {

// Paddle's own `pd_op`. Ops in a dialect of ours would run, but break translation and jit.save.
pir::Dialect* OperatorDialect();

namespace pir_op {

OpInfoTuple Describe(const OpDef& op);
void Verify(const OpDef& op, const pir::Operation& operation);
void KeepInOrder(const OpDef& op, pir::Operation* operation);
phi::Attribute ReadAttribute(const AttrDef& def, const pir::AttributeMap& attributes);
// The types of the tensors in an operand or a result.
std::vector<pir::Type> TensorTypes(const SlotDef& slot, pir::Value value);
// With tensors that have no data, and no outputs yet.
Call CallOf(const OpDef& op, const std::vector<pir::Value>& operands,
            const pir::AttributeMap& attributes);
std::vector<pir::Type> InferTypes(const OpDef& op, const std::vector<pir::Value>& operands,
                                  const pir::AttributeMap& attributes);
void InferSymbols(const OpDef& op, const pir::Operation& operation,
                  pir::InferSymbolicShapeContext* context);
Slots<pir::Value> BuildBackward(const OpDef& op, const pir::Operation& forward,
                                const Slots<pir::Value>& inputs, const Slots<pir::Value>& outputs,
                                const Slots<pir::Value>& output_grads,
                                const Slots<bool>& stop_gradients);

}  // namespace pir_op

template <typename Derived, const OpDef& kDef, typename... Traits>
class PirOp : public pir::Op<Derived, paddle::dialect::OpYamlInfoInterface,
                             paddle::dialect::InferMetaInterface, pir::InferSymbolicShapeInterface,
                             Traits...> {
 public:
  using PirOp::Op::Op;

  static OpInfoTuple GetOpInfo() { return pir_op::Describe(kDef); }

  void VerifySig() {
    Guarded(kDef, [&] { pir_op::Verify(kDef, *this->operation()); });
    // This runs when the op is built or translated. `_pir/guards.py` runs it after a load.
    pir_op::KeepInOrder(kDef, this->operation());
  }

  static void InferMeta(phi::InferMetaContext* context) {
    Guarded(kDef, [&] { RunInferMeta(kDef, context); });
  }

  static std::vector<pir::Type> InferMeta(const std::vector<pir::Value>& operands,
                                          pir::AttributeMap* attributes) {
    return Guarded(kDef, [&] { return pir_op::InferTypes(kDef, operands, *attributes); });
  }

  bool InferSymbolicShape(pir::InferSymbolicShapeContext* context) {
    Guarded(kDef, [&] { pir_op::InferSymbols(kDef, *this->operation(), context); });
    return true;
  }

  static Slots<pir::Value> Vjp(pir::Operation* forward, const Slots<pir::Value>& inputs,
                               const Slots<pir::Value>& outputs,
                               const Slots<pir::Value>& output_grads,
                               const Slots<bool>& stop_gradients) {
    return Guarded(kDef, [&] {
      return pir_op::BuildBackward(kDef, *forward, inputs, outputs, output_grads, stop_gradients);
    });
  }

 protected:
  template <typename T>
  T Attr(int index) {
    const AttrDef& def = kDef.attributes[index];
    return paddle::get<T>(Decode(def, pir_op::ReadAttribute(def, this->operation()->attributes())));
  }
};

}  // namespace paddle_ext
