#include "runtime/op/op_def.h"

#include <algorithm>

namespace paddle_ext {

OpDef InPlaceForm(const OpDef& op, const char* name, const std::vector<int>& updates) {
  OpDef form = op;
  form.name = name;
  form.type += '_';
  form.out_of_place = &op;
  for (size_t slot = 0; slot < updates.size(); ++slot) {
    if (updates[slot] < 0) continue;
    SlotDef& output = form.outputs[slot];
    output.source = updates[slot];
    output.flags &= ~kView;
    output.flags |= kInPlace | (op.inputs[output.source].flags & kOptional);
  }
  return form;
}

bool IsDirect(const OpDef& op) {
  const auto is_view = [](const SlotDef& slot) { return slot.Is(kView); };
  const auto is_plain = [](const AttrDef& def) { return def.form == AttrForm::kPlain; };
  return op.dtype_sources.empty() && op.out_of_place == nullptr &&
         std::none_of(op.outputs.begin(), op.outputs.end(), is_view) &&
         std::all_of(op.attributes.begin(), op.attributes.end(), is_plain);
}

}  // namespace paddle_ext
