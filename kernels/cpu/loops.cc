#include "kernels/cpu/loops.h"

#include "kernels/cpu/comm/combine.h"
#include "kernels/cpu/lanes.h"

namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL {
namespace {

template <typename Combine>
void Transform(Span to, Span from, const Combine& combine) {
  VisitFloats(to, [&](auto* out) {
    VisitFloats(from, [&](const auto* in) {
      ForEachVec(to.size, [&](Cursor c) { c.Store(out, combine(c.Load(out), c.Load(in))); });
    });
  });
}

[[gnu::flatten]] void Scale(Span to, Span from, float factor) {
  Transform(to, from, [=](Vec /*old*/, Vec value) { return value * factor; });
}

[[gnu::flatten]] void Add(Span to, Span from) {
  Transform(to, from, [](Vec old, Vec value) { return old + value; });
}

}  // namespace

const Loops kLoops{Scale, Add, Combine, Stream};

}  // namespace paddle_ext::cpu::PADDLE_EXT_VECTOR_LEVEL
