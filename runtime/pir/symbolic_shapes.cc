// CINN asks each op for its results' dimensions in terms of its operands' symbols. We number those
// symbols -2, -3 and so on, and run the spec's shape rules, which pass an unknown dimension on as
// it is. Whatever they compute from one is -1, and gets a new symbol.
#include <algorithm>
#include <vector>

#include "paddle/pir/include/core/builtin_type.h"
#include "runtime/op/meta.h"
#include "runtime/pir/op.h"

namespace paddle_ext::pir_op {
namespace {

using symbol::DimExpr;
using Tensor = symbol::TensorShapeOrDataDimExprs;
using Tensors = symbol::TensorListShapeOrDataDimExprs;

class Symbols {
 public:
  explicit Symbols(pir::InferSymbolicShapeContext* context) : context_(context) {}

  // Puts the numbers of the operand's symbols in place of its tensors' unknown dimensions.
  void Number(pir::Value operand, const std::vector<phi::DenseTensor*>& tensors) {
    if (tensors.empty() || !context_->HasShapeOrDataForValue(operand)) return;
    const symbol::ShapeOrDataDimExprs& known = context_->GetShapeOrDataForValue(operand);
    Tensors shapes;
    if (known.isa<Tensors>()) shapes = known.dyn_cast<Tensors>();
    if (known.isa<Tensor>()) shapes.push_back(known.dyn_cast<Tensor>());
    for (size_t i = 0; i < std::min(shapes.size(), tensors.size()); ++i) {
      std::vector<int64_t> dims = common::vectorize(tensors[i]->dims());
      if (dims.size() != shapes[i].shape().size()) continue;
      for (size_t axis = 0; axis < dims.size(); ++axis) {
        if (dims[axis] < 0) dims[axis] = NumberOf(shapes[i].shape()[axis]);
      }
      tensors[i]->Resize(common::make_ddim(dims));
    }
  }

  // The shape of a result. `ruled` is what the rules made of it, or null.
  Tensor Shape(pir::Type type, const phi::DenseTensor* ruled) const {
    const phi::DDim dims = type.dyn_cast<pir::DenseTensorType>().dims();
    const bool is_ruled = ruled != nullptr && ruled->dtype() != phi::DataType::UNDEFINED &&
                          ruled->dims().size() == dims.size();
    std::vector<DimExpr> shape;
    for (int axis = 0; axis < dims.size(); ++axis) {
      if (dims[axis] >= 0) {
        shape.emplace_back(dims[axis]);
      } else if (is_ruled && ruled->dims()[axis] <= kFirst) {
        shape.push_back(symbols_.at(kFirst - ruled->dims()[axis]));
      } else {
        shape.emplace_back(context_->GetNextSymName());
      }
    }
    return Tensor(shape);
  }

 private:
  static constexpr int64_t kFirst = -2;

  int64_t NumberOf(const DimExpr& symbol) {
    auto found = std::find(symbols_.begin(), symbols_.end(), symbol);
    if (found == symbols_.end()) found = symbols_.insert(found, symbol);
    return kFirst - (found - symbols_.begin());
  }

  pir::InferSymbolicShapeContext* context_;
  std::vector<DimExpr> symbols_;
};

}  // namespace

void InferSymbols(const OpDef& op, const pir::Operation& operation,
                  pir::InferSymbolicShapeContext* context) {
  Symbols symbols(context);
  Call call = CallOf(op.out_of_place != nullptr ? *op.out_of_place : op,
                     operation.operands_source(), operation.attributes());
  for (size_t slot = 0; slot < op.inputs.size(); ++slot) {
    symbols.Number(operation.operand_source(slot), call.inputs[slot]);
  }
  call.AddOutputs();
  {
    const meta::FollowingSymbols following;
    call.InferMeta();
  }

  for (size_t slot = 0; slot < op.outputs.size(); ++slot) {
    const pir::Value result = operation.result(slot);
    if (!result.type()) continue;
    const SlotDef& def = op.outputs[slot];
    const auto& ruled = def.Is(kInPlace) ? call.inputs[def.source] : call.outputs[slot];
    Tensors shapes;
    for (const pir::Type& type : TensorTypes(def, result)) {
      const size_t i = shapes.size();
      shapes.push_back(symbols.Shape(type, i < ruled.size() ? ruled[i] : nullptr));
    }
    if (def.Is(kList)) {
      context->SetShapeOrDataForValue(result, shapes);
    } else {
      context->SetShapeOrDataForValue(result, shapes[0]);
    }
  }
}

}  // namespace paddle_ext::pir_op
