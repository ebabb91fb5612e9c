#include "kernels/cpu/convert.h"

#include "kernels/base/functions.h"
#include "kernels/base/loops.h"

namespace paddle_ext::cpu {

void Convert(Span to, Span from, float factor, Machine machine) {
  ParallelFor(machine.threads, BlockCount(to.size),
              [&](int64_t i) { machine.loops().scale(BlockOf(to, i), BlockOf(from, i), factor); });
}

void Fill(float* to, int64_t size, float value, Machine machine) {
  ForEachElement(machine, size, Constant{value}, to);
}

void Add(Span to, Span from, Machine machine) {
  ParallelFor(machine.threads, BlockCount(to.size),
              [&](int64_t i) { machine.loops().add(BlockOf(to, i), BlockOf(from, i)); });
}

}  // namespace paddle_ext::cpu
