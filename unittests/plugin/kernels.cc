#include <algorithm>
#include <atomic>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

#include "generated/infer_meta.h"
#include "generated/ops.h"

namespace probe_ops {

using phi::DenseTensor;

template <typename T, typename Context>
void ScaledProductKernel(const Context& dev_ctx, const DenseTensor& x,
                         const paddle::optional<DenseTensor>& y, float factor, DenseTensor* out) {
  T* result = dev_ctx.template Alloc<T>(out);
  for (int64_t i = 0; i < x.numel(); ++i)
    result[i] = factor * x.data<T>()[i] * (y ? y->data<T>()[i] : 1);
}
PADDLE_EXT_INSTANTIATE(ScaledProductKernel);

template <typename T, typename Context>
void ScaledProductGradKernel(const Context& dev_ctx, const DenseTensor& x,
                             const paddle::optional<DenseTensor>& y, const DenseTensor& out_grad,
                             float factor, DenseTensor* x_grad, DenseTensor* y_grad) {
  ScaledProductKernel<T>(dev_ctx, out_grad, y, factor, x_grad);
  if (y) ScaledProductKernel<T>(dev_ctx, out_grad, x, factor, y_grad);
}
PADDLE_EXT_INSTANTIATE(ScaledProductGradKernel);

template <typename T, typename Context>
void ExpEachKernel(const Context& dev_ctx, const std::vector<const DenseTensor*>& xs,
                   std::vector<DenseTensor*> outs, DenseTensor* total) {
  T& sum = *dev_ctx.template Alloc<T>(total) = 0;
  for (size_t k = 0; k < xs.size(); ++k) {
    T* out = dev_ctx.template Alloc<T>(outs[k]);
    for (int64_t i = 0; i < xs[k]->numel(); ++i) sum += out[i] = std::exp(xs[k]->data<T>()[i]);
  }
}
PADDLE_EXT_INSTANTIATE(ExpEachKernel);

template <typename T, typename Context>
void ExpEachGradKernel(const Context& dev_ctx, const std::vector<const DenseTensor*>& outs,
                       const std::vector<const DenseTensor*>& outs_grad,
                       const DenseTensor& total_grad, std::vector<DenseTensor*> xs_grad) {
  for (size_t k = 0; k < outs.size(); ++k) {
    T* grad = dev_ctx.template Alloc<T>(xs_grad[k]);
    for (int64_t i = 0; i < outs[k]->numel(); ++i) {
      grad[i] = outs[k]->data<T>()[i] * (outs_grad[k]->data<T>()[i] + *total_grad.data<T>());
    }
  }
}
PADDLE_EXT_INSTANTIATE(ExpEachGradKernel);

void EchoInferMeta(const phi::MetaTensor& x, const std::vector<int>& ints, phi::MetaTensor* table) {
  paddle_ext::meta::Set(table, x.dtype(), {x.dims()[0], paddle_ext::meta::Len(ints)});
}

template <typename T, typename Context>
void EchoKernel(const Context& dev_ctx, const DenseTensor& /*x*/, bool on, int lambda, int64_t big,
                float small, double precise, const std::string& text, const std::vector<int>& ints,
                const std::vector<int64_t>& longs, const std::vector<float>& floats,
                const std::vector<std::string>& texts, DenseTensor* sums, DenseTensor* table) {
  const auto sum = [](const auto& values) {
    return std::accumulate(values.begin(), values.end(), 0.0);
  };
  const std::string joined = std::accumulate(texts.begin(), texts.end(), std::string());
  const std::vector<double> values{1.0 * on,   1.0 * lambda, static_cast<double>(big),
                                   small,      precise,      sum(text),
                                   sum(ints),  sum(longs),   sum(floats),
                                   sum(joined)};
  std::copy(values.begin(), values.end(), dev_ctx.template Alloc<double>(sums));
  std::fill_n(dev_ctx.template Alloc<T>(table), table->numel(), 0);
}
PADDLE_EXT_INSTANTIATE(EchoKernel);

template <typename T, typename Context>
void BumpKernel(const Context& /*dev_ctx*/, const DenseTensor& x, bool fail, DenseTensor* x_out) {
  if (fail) throw std::runtime_error("a plain C++ exception");
  for (int64_t i = 0; i < x.numel(); ++i) x_out->data<T>()[i] += 1;
}
PADDLE_EXT_INSTANTIATE(BumpKernel);

template <typename T, typename Context>
void BumpEachKernel(const Context& dev_ctx, const std::vector<const phi::DenseTensor*>& xs,
                    std::vector<phi::DenseTensor*> xs_out) {
  for (size_t i = 0; i < xs.size(); ++i) BumpKernel<T>(dev_ctx, *xs[i], false, xs_out[i]);
}
PADDLE_EXT_INSTANTIATE(BumpEachKernel);

template <typename T, typename Context>
void StepEachKernel(const Context& dev_ctx, const std::vector<const phi::DenseTensor*>& xs,
                    std::vector<phi::DenseTensor*> xs_out) {
  BumpEachKernel<T>(dev_ctx, xs, std::move(xs_out));
}
PADDLE_EXT_INSTANTIATE(StepEachKernel);

template <typename T, typename Context>
void NoisyKernel(const Context& dev_ctx, const DenseTensor& x, bool restart, DenseTensor* out) {
  static std::atomic<int> calls;
  if (restart) calls = 0;
  const auto draw = static_cast<T>(calls++ * 37 % 101);
  T* result = dev_ctx.template Alloc<T>(out);
  for (int64_t i = 0; i < x.numel(); ++i) result[i] = x.data<T>()[i] + draw;
}
PADDLE_EXT_INSTANTIATE(NoisyKernel);

template <typename T, typename Context>
void NoisyUntaggedKernel(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  NoisyKernel<T>(dev_ctx, x, false, out);
}
PADDLE_EXT_INSTANTIATE(NoisyUntaggedKernel);

template <typename T, typename Context>
void NoisyCalledPureKernel(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  NoisyKernel<T>(dev_ctx, x, false, out);
}
PADDLE_EXT_INSTANTIATE(NoisyCalledPureKernel);

template <typename T, typename Context>
void ShapesKernel(const Context& dev_ctx, const DenseTensor& /*x*/, const DenseTensor& /*y*/,
                  const paddle::optional<DenseTensor>& /*z*/, int /*axis*/, int /*step*/,
                  bool /*keep*/, const std::vector<int>& /*more*/, DenseTensor* spread,
                  DenseTensor* reduced, DenseTensor* computed, DenseTensor* listed) {
  for (DenseTensor* out : {spread, reduced, computed, listed}) {
    auto* bytes = static_cast<char*>(dev_ctx.Alloc(out, out->dtype()));
    std::fill_n(bytes, out->numel() * phi::SizeOf(out->dtype()), 0);
  }
}
PADDLE_EXT_INSTANTIATE(ShapesKernel);

template <typename T, typename Context>
void ExpTimesKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& y,
                    DenseTensor* out) {
  T* result = dev_ctx.template Alloc<T>(out);
  for (int64_t i = 0; i < x.numel(); ++i) result[i] = std::exp(x.data<T>()[i]) * y.data<T>()[i];
}
PADDLE_EXT_INSTANTIATE(ExpTimesKernel);

template <typename T, typename Context>
void ExpTimesGradKernel(const Context& dev_ctx, const DenseTensor& y, const DenseTensor& out,
                        const DenseTensor& out_grad, DenseTensor* x_grad, DenseTensor* y_grad) {
  T* of_x = dev_ctx.template Alloc<T>(x_grad);
  for (int64_t i = 0; i < y.numel(); ++i) of_x[i] = out.data<T>()[i] * out_grad.data<T>()[i];
  if (y_grad == nullptr) return;
  T* of_y = dev_ctx.template Alloc<T>(y_grad);
  for (int64_t i = 0; i < y.numel(); ++i) {
    if (y.data<T>()[i] == 0) paddle_ext::Fail("y is zero");
    of_y[i] = of_x[i] / y.data<T>()[i];
  }
}
PADDLE_EXT_INSTANTIATE(ExpTimesGradKernel);

template <typename T, typename Context>
void ExpTimesDoubleGradKernel(const Context& dev_ctx, const DenseTensor& y, const DenseTensor& out,
                              const DenseTensor& grad_out, const DenseTensor& grad_x_grad,
                              const paddle::optional<DenseTensor>& grad_y_grad, DenseTensor* y_grad,
                              DenseTensor* out_grad, DenseTensor* grad_out_grad) {
  T* of_y = dev_ctx.template Alloc<T>(y_grad);
  T* of_out = dev_ctx.template Alloc<T>(out_grad);
  T* of_grad = dev_ctx.template Alloc<T>(grad_out_grad);
  for (int64_t i = 0; i < y.numel(); ++i) {
    const T through_y = grad_y_grad ? grad_y_grad->data<T>()[i] / y.data<T>()[i] : 0;
    const T both = grad_x_grad.data<T>()[i] + through_y;
    of_y[i] = -through_y * out.data<T>()[i] * grad_out.data<T>()[i] / y.data<T>()[i];
    of_out[i] = both * grad_out.data<T>()[i];
    of_grad[i] = both * out.data<T>()[i];
  }
}
PADDLE_EXT_INSTANTIATE(ExpTimesDoubleGradKernel);

void TwiceInferMeta(const phi::MetaTensor& x, const std::string& fault, phi::MetaTensor* out) {
  const int64_t rows = x.dims()[0];
  if (rows < 0 && fault == "refusal") paddle_ext::Fail("x has no rows");
  int64_t doubled = rows < 0 ? -1 : 2 * rows - static_cast<int>(fault == "shape");
  if (rows < 0 && fault == "unknown") doubled = rows * rows;
  paddle_ext::meta::Set(out, fault == "dtype" ? phi::DataType::FLOAT32 : x.dtype(),
                        {doubled, x.dims()[1]});
}

template <typename T, typename Context>
void TwiceKernel(const Context& dev_ctx, const DenseTensor& x, const std::string& fault,
                 DenseTensor* out) {
  if (fault == "resize") out->Resize({2 * x.numel()});
  if (fault == "unallocated") return;
  T* result = fault == "early" ? out->data<T>() : dev_ctx.template Alloc<T>(out);
  const int64_t period = fault == "batch" ? 12 : x.numel();
  const int64_t size = out->numel() + (fault == "past" ? 1 : 0) - (fault == "gap" ? 1 : 0);
  for (int64_t i = 0; i < size; ++i) {
    result[i] = x.data<T>()[i % period] + (fault == "add" ? result[i] : 0);
  }
  if (fault == "before") result[-1] = 1;
  if (fault == "add past") result[size] += 1;
  if (fault == "grown") out->Resize({4096, 3});
  if (fault == "input") const_cast<T*>(x.data<T>())[0] = 0;
}
PADDLE_EXT_INSTANTIATE(TwiceKernel);

template <typename T, typename Context>
void TwiceGradKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& out_grad,
                     const std::string& fault, DenseTensor* x_grad) {
  T* grad = dev_ctx.template Alloc<T>(x_grad);
  const T* upper = out_grad.data<T>();
  const int64_t first = fault == "gradient gap" ? 1 : 0;
  for (int64_t i = first; i < x.numel(); ++i) grad[i] = upper[i] + upper[i + x.numel()];
  if (fault == "gradient past") grad[x.numel()] = 0;
  if (fault == "gradient") grad[x.numel() - 1] *= 1.001;
}
PADDLE_EXT_INSTANTIATE(TwiceGradKernel);

template <typename T, typename Context>
void OverrunKernel(const Context& /*dev_ctx*/, const DenseTensor& x, DenseTensor* x_out) {
  x_out->data<T>()[x.numel()] = 0;
}
PADDLE_EXT_INSTANTIATE(OverrunKernel);

void AboveZeroInferMeta(const phi::MetaTensor& x, phi::MetaTensor* out) {
  paddle_ext::meta::Set(out, x.dtype(), {-1});
}

template <typename T, typename Context>
void AboveZeroKernel(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  const auto is_kept = [](T value) { return value > 0; };
  const T* begin = x.data<T>();
  out->Resize({std::count_if(begin, begin + x.numel(), is_kept)});
  std::copy_if(begin, begin + x.numel(), dev_ctx.template Alloc<T>(out), is_kept);
}
PADDLE_EXT_INSTANTIATE(AboveZeroKernel);

template <typename T, typename Context>
void AboveZeroGradKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& out_grad,
                         DenseTensor* x_grad) {
  const T* next = out_grad.data<T>();
  std::transform(x.data<T>(), x.data<T>() + x.numel(), dev_ctx.template Alloc<T>(x_grad),
                 [&](T value) { return value > 0 ? *next++ : 0; });
}
PADDLE_EXT_INSTANTIATE(AboveZeroGradKernel);

template <typename T, typename Context>
void ProductKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& y,
                   const paddle::optional<DenseTensor>& z, DenseTensor* out) {
  T* result = dev_ctx.template Alloc<T>(out);
  for (int64_t i = 0; i < x.numel(); ++i) {
    const float product = static_cast<float>(x.data<T>()[i]) * static_cast<float>(y.data<T>()[i]);
    result[i] = static_cast<T>(product * (z ? z->data<float>()[i] : 1));
  }
}
PADDLE_EXT_INSTANTIATE(ProductKernel);

}  // namespace probe_ops
