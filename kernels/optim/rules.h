// The list of update rules. A rule is a struct like AdamW, and both devices' loops are built for
// each. One that needs no norms of whole tensors takes its step in a single pass.
#pragma once

#include <cstdint>
#include <string_view>

#include "kernels/optim/adamw.h"
#include "kernels/optim/lamb.h"

namespace paddle_ext::optim {

enum class Rule : uint8_t { kLamb, kAdamW };

// Calls `visit` with the rule's struct.
template <typename Visitor>
constexpr auto VisitRule(Rule rule, const Visitor& visit) {
  return rule == Rule::kLamb ? visit(Lamb{}) : visit(AdamW{});
}

inline Rule RuleNamed(std::string_view name) {
  return name == Lamb::kName ? Rule::kLamb : Rule::kAdamW;
}

}  // namespace paddle_ext::optim
