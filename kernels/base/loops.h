// Two loops that run a function of scalars over arrays. These run on the CPU, vectorised and
// threaded. loops.cuh has the same two for the GPU, which take a stream in place of the Machine.
//
// A function that serves both is a struct whose operator() is marked PADDLE_EXT_INLINE. It gets an
// argument for each operand, in RealOf its element type, and must not throw:
//
//   const T*   an input, by value
//   T*         an output, by reference. It must be assigned. It may be the same array as an input
//   Bits       an input, as a bool; only in ForEachElement
//
// Results depend on neither the vector level nor the threads, given the flags of loops.cmake.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/base/inline.h"
#include "kernels/base/operands.h"
#include "kernels/cpu/chunks.h"
#include "kernels/cpu/parallel.h"

namespace paddle_ext {

// Calls function(operands[i]...) for each i in [0, size).
//
//   struct Product {
//     PADDLE_EXT_INLINE void operator()(float& out, float x, float y) const { out = x * y; }
//   };
//   ForEachElement(cpu::Machine{}, size, Product{}, out, x, y);
template <typename Function, typename... Operands>
void ForEachElement(cpu::Machine machine, int64_t size, Function function, Operands... operands) {
  const auto run_block = [&](int64_t block) {
    const int64_t begin = block * cpu::kBlock;
    const int64_t end = std::min(begin + cpu::kBlock, size);
    cpu::MapChunks(machine, begin, end, function, operands...);
  };
  cpu::ParallelFor(machine.threads, cpu::BlockCount(size), run_block, cpu::DenormalMode::Current());
}

// Calls function(row) for each row of a matrix. The row has these members:
//
//   index, begin                              its number, and that times `width`
//   Map(function, operands...)                ForEachElement over `width` elements
//   Sum(term, inputs...)                      the sum of term(inputs[i]...), in a fixed order
//   Reduce(neutral, combine, term, inputs...) the same with another symmetric operation
//   Store(to, value)                          writes one element, such as a total
//
//   template <typename Row>
//   PADDLE_EXT_INLINE void operator()(const Row& row) const {
//     const float total = row.Sum([](float x) { return x; }, x + row.begin);
//     row.Map([=](float& out, float x) { out = x / total; }, out + row.begin, x + row.begin);
//   }
//
// On a GPU several threads run the function for one row. So it writes only through Map and Store,
// does not read what it has written, and makes the same calls for every row. Only its last pass
// over an input may overwrite that.
template <typename Function>
void ForEachRow(cpu::Machine machine, int64_t rows, int64_t width, Function function) {
  const int64_t per_block = std::max<int64_t>(1, cpu::kBlock / std::max<int64_t>(1, width));
  const auto run_block = [&](int64_t block) {
    const int64_t end = std::min((block + 1) * per_block, rows);
    for (int64_t index = block * per_block; index < end; ++index) {
      function(cpu::Row{index, index * width, width, machine});
    }
  };
  cpu::ParallelFor(machine.threads, (rows + per_block - 1) / per_block, run_block,
                   cpu::DenormalMode::Current());
}

}  // namespace paddle_ext
