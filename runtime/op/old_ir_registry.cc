#include "runtime/op/registry.h"

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/core/compat/op_utils.h"
#include "runtime/abi/paddle_symbols.h"

namespace paddle_ext {

// A custom op with no slots. A custom op's own slots could not be lists unless in place, and would
// carry suffixes such as @VECTOR.
void RegisterOldIrType(const std::string& type) {
  // Through the builder, because the size of OpMetaInfo depends on the wheel's build flags.
  paddle::OpMetaInfoBuilder(std::string(type), 0)
      .SetKernelFn([](paddle::CustomOpKernelContext*) {
        PADDLE_THROW(common::errors::Unimplemented("This op has no kernel for the device."));
      })
      .SetInferShapeFn([](const auto&...) { return std::vector<std::vector<int64_t>>(); })
      .SetInferDtypeFn([](const auto&...) { return std::vector<phi::DataType>(); });

  // Left in the map, it would be registered again as custom_op.<type> by the next custom op that
  // anybody loads, and translation would pick that. Leaked, as we cannot destroy it either.
  auto& map = paddle::OpMetaInfoMap::Instance();
  const auto* infos = new std::vector<paddle::OpMetaInfo>(std::move(map[type]));
  const_cast<std::unordered_map<std::string, std::vector<paddle::OpMetaInfo>>&>(map.GetMap())
      .erase(type);
  paddle::framework::RegisterOperatorWithMetaInfo(*infos, nullptr);
}

void RegisterOldIrOp(const OpDef& op) {
  phi::KernelSignature signature(op.type.c_str());
  for (const SlotDef& slot : op.inputs) signature.input_names.push_back(slot.legacy_name);
  for (const AttrDef& attribute : op.attributes) signature.attr_names.push_back(attribute.name);
  for (const SlotDef& slot : op.outputs) signature.output_names.push_back(slot.legacy_name);
  phi::OpUtilsMap::Instance().InsertArgumentMappingFn(
      op.type, [signature](const phi::ArgumentMappingContext&) { return signature; });
  RegisterOldIrType(op.type);
}

}  // namespace paddle_ext
