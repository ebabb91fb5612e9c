#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include "generated/ops.h"

namespace probe_ops {

using phi::DenseTensor;

// Fault 1 leaves a size unknown, and fault 2 changes one that the rule gave.
template <typename T, typename Context>
void PositivesKernel(const Context& dev_ctx, const DenseTensor& x, int fault, DenseTensor* values,
                     DenseTensor* places) {
  if (fault == 1) return;
  const T* in = x.data<T>();
  const int64_t count = std::count_if(in, in + x.numel(), [](T value) { return value > 0; });
  values->Resize({count});
  places->Resize({count, fault == 2 ? 2 : 1});
  dev_ctx.template Alloc<T>(values);
  dev_ctx.template Alloc<int64_t>(places);
  for (int64_t i = 0, taken = 0; i < x.numel(); ++i) {
    if (in[i] <= 0) continue;
    values->data<T>()[taken] = in[i];
    places->data<int64_t>()[taken++] = i;
  }
}
PADDLE_EXT_INSTANTIATE(PositivesKernel);

template <typename T, typename Context>
void PositivesGradKernel(const Context& dev_ctx, const DenseTensor& x,
                         const DenseTensor& values_grad, DenseTensor* x_grad) {
  T* out = dev_ctx.template Alloc<T>(x_grad);
  for (int64_t i = 0, taken = 0; i < x.numel(); ++i) {
    out[i] = x.data<T>()[i] > 0 ? values_grad.data<T>()[taken++] : 0;
  }
}
PADDLE_EXT_INSTANTIATE(PositivesGradKernel);

template <typename T, typename Context>
void NarrowKernel(const Context& dev_ctx, const DenseTensor& x, phi::DataType /*dtype*/,
                  DenseTensor* out) {
  std::transform(x.data<float>(), x.data<float>() + x.numel(), dev_ctx.template Alloc<T>(out),
                 [](float value) { return static_cast<T>(value); });
}
PADDLE_EXT_INSTANTIATE(NarrowKernel);

template <typename T, typename Context>
void WidenKernel(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  std::transform(x.data<T>(), x.data<T>() + x.numel(), dev_ctx.template Alloc<float>(out),
                 [](T value) { return static_cast<float>(value); });
}
PADDLE_EXT_INSTANTIATE(WidenKernel);

template <typename T, typename Context>
void OnlyGpuKernel(const Context& /*dev_ctx*/, const DenseTensor& x, DenseTensor* out) {
  out->ShareDataWith(x);
}
PADDLE_EXT_INSTANTIATE_GPU(OnlyGpuKernel);

template <typename T, typename Context>
void LogFirstKernel(const Context& /*dev_ctx*/, const DenseTensor& x, const std::string& path,
                    int ring_id, phi::DataType dtype, const phi::Scalar& note) {
  std::ofstream(path, std::ios::app)
      << x.data<T>()[0] << " " << ring_id << " " << phi::DataTypeToString(dtype) << " "
      << note.to<double>() << "\n";
}
PADDLE_EXT_INSTANTIATE(LogFirstKernel);

template <typename T, typename Context>
void DoubleEachKernel(const Context& dev_ctx, const std::vector<const DenseTensor*>& xs,
                      std::vector<DenseTensor*> outs) {
  for (size_t i = 0; i < xs.size(); ++i) {
    const T* in = xs[i]->data<T>();
    std::transform(in, in + xs[i]->numel(), dev_ctx.template Alloc<T>(outs[i]),
                   [](T value) { return 2 * value; });
  }
}
PADDLE_EXT_INSTANTIATE(DoubleEachKernel);

}  // namespace probe_ops
