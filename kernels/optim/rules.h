// The list of update rules. A rule is a struct like Lamb, and both devices' loops are built for
// each.
#pragma once

#include <cstdint>

#include "kernels/optim/lamb.h"

namespace paddle_ext::optim {

enum class Rule : uint8_t { kLamb };

// Calls `visit` with the rule's struct. A new rule adds its case here.
template <typename Visitor>
constexpr auto VisitRule(Rule /*rule*/, const Visitor& visit) {
  return visit(Lamb{});
}

}  // namespace paddle_ext::optim
