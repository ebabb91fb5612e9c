// What an op with `compute` and its backward op call: their InferMeta and their kernels.
#pragma once

#include <cstdint>
#include <type_traits>
#include <vector>

#include "kernels/cpu/formula/kernel.h"
#include "kernels/gpu/formula/run.h"
#include "runtime/op/kernel.h"
#include "runtime/op/meta.h"

namespace paddle_ext::formula {

struct Tensor {
  const char* name;
  Length length;
  std::vector<int> sources;  // of an output: the inputs that it depends on
};

// The fields of codegen/formula/graph.py's Formula that decide shapes.
struct Signature {
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  std::vector<std::vector<int>> unstretched;
  bool reduces;
};

// A backward op takes the inputs and then the outputs' gradients, and gives the inputs' gradients.
// Any gradient may be absent.
enum class Direction : uint8_t { kForward, kBackward };

void Infer(const Signature& signature, Direction direction, const meta::TensorList& inputs,
           const std::vector<phi::MetaTensor*>& outputs);

struct Arguments {
  std::vector<const phi::DenseTensor*> inputs;
  std::vector<double> attributes;
  std::vector<phi::DenseTensor*> outputs;
};

struct Kernels {
  const cpu::FormulaKernel* (*cpu)(cpu::VectorLevel);
  gpu::FormulaLauncher gpu;
};

#ifdef PADDLE_EXT_WITH_GPU
#define PADDLE_EXT_LAUNCHER_OF(Name) gpu::Launch##Name
#else
#define PADDLE_EXT_LAUNCHER_OF(Name) nullptr
#endif

// Gathers what formulas_cpu.cc and formulas_gpu.cu define for an op, as kernels::k<Name>.
#define PADDLE_EXT_DECLARE_FORMULA(Name)                                                       \
  namespace kernels {                                                                          \
  using paddle_ext::cpu::VectorLevel;                                                          \
  namespace baseline {                                                                         \
  extern const paddle_ext::cpu::FormulaKernel k##Name;                                         \
  }                                                                                            \
  namespace avx2 {                                                                             \
  extern const paddle_ext::cpu::FormulaKernel k##Name;                                         \
  }                                                                                            \
  namespace avx512 {                                                                           \
  extern const paddle_ext::cpu::FormulaKernel k##Name;                                         \
  }                                                                                            \
  namespace gpu {                                                                              \
  std::remove_pointer_t<paddle_ext::gpu::FormulaLauncher> Launch##Name;                        \
  }                                                                                            \
  constexpr paddle_ext::formula::Kernels k##Name{                                              \
      []([[maybe_unused]] VectorLevel level) { return &PADDLE_EXT_OF_LEVEL(level, k##Name); }, \
      PADDLE_EXT_LAUNCHER_OF(Name)};                                                           \
  }

void Run(const phi::CPUContext& context, const Signature& signature, Direction direction,
         Kernels kernels, const Arguments& arguments);
// Only in a build for a CUDA Paddle.
void Run(const phi::GPUContext& context, const Signature& signature, Direction direction,
         Kernels kernels, const Arguments& arguments);

}  // namespace paddle_ext::formula
