#include "runtime/device/portable.h"

#include <exception>
#include <vector>

#include "kernels/gpu/stream.h"
#include "paddle/phi/core/generator.h"
#include "runtime/op/kernel_checks.h"

namespace paddle_ext {
namespace {

Random RandomFrom(const phi::DeviceContext& context, int64_t seed) {
  if (seed != 0) return {static_cast<uint64_t>(seed)};
  if (const OpDef* op = KernelChecks::Running(); op != nullptr && !op->random) {
    Fail<std::runtime_error>(
        "the kernel draws random numbers, so its spec needs `tags : random`. A backward op should "
        "not draw again, but read what the forward op drew from an intermediate output");
  }
  // A GPU's generator has this engine too, and Paddle seeds, saves and restores it with the rest.
  return {context.GetGenerator()->Random64()};
}

}  // namespace

Random NewRandom(const phi::CPUContext& context, int64_t seed) { return RandomFrom(context, seed); }

#ifdef PADDLE_EXT_WITH_GPU
Random NewRandom(const phi::GPUContext& context, int64_t seed) {
  if (seed == 0) gpu::RefuseGraphCapture("a kernel that draws random numbers", context.stream());
  return RandomFrom(context, seed);
}
#endif

void ParallelFor(const phi::CPUContext& context, int64_t count,
                 const std::function<void(int64_t)>& body) {
  const int threads = LoopsOn(context).threads;
  const int64_t runs = std::min<int64_t>(threads, count);
  std::vector<std::exception_ptr> failures(std::max<int64_t>(runs, 0));
  const auto take = [&](int64_t run) {
    try {
      for (int64_t i = count * run / runs; i < count * (run + 1) / runs; ++i) body(i);
    } catch (...) {
      failures[run] = std::current_exception();
    }
  };
  cpu::ParallelFor(threads, runs, take, cpu::DenormalMode::Current());
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
}

}  // namespace paddle_ext
