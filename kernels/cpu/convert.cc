#include "kernels/cpu/convert.h"

#include "kernels/cpu/parallel.h"

namespace paddle_ext::cpu {

void Convert(Span to, Span from, float factor, Machine machine) {
  ParallelFor(machine.threads, BlockCount(to.size),
              [&](int64_t i) { machine.loops().scale(BlockOf(to, i), BlockOf(from, i), factor); });
}

void Add(Span to, Span from, Machine machine) {
  ParallelFor(machine.threads, BlockCount(to.size),
              [&](int64_t i) { machine.loops().add(BlockOf(to, i), BlockOf(from, i)); });
}

}  // namespace paddle_ext::cpu
