#include <algorithm>
#include <numeric>
#include <vector>

#include "generated/infer_meta.h"
#include "generated/ops.h"
#include "paddle/phi/kernels/concat_kernel.h"
#include "paddle/phi/kernels/elementwise_add_kernel.h"
#include "paddle/phi/kernels/split_kernel.h"
#include "paddle/phi/kernels/unbind_kernel.h"

namespace probe_ops {

using phi::DenseTensor;
using phi::MetaTensor;
using phi::Scalar;

template <typename T, typename Context>
void ReportKernel(const Context& dev_ctx, const DenseTensor& /*x*/, const Scalar& value,
                  const Scalar& small, const Scalar& big, const Scalar& real, const Scalar& flag,
                  const std::vector<Scalar>& values, const phi::IntArray& sizes,
                  const std::vector<bool>& flags, const std::vector<double>& reals,
                  phi::DataType dtype, phi::DataLayout layout, phi::Place place, int ring_id,
                  DenseTensor* seen) {
  const auto sum = [](const auto& items) {
    return std::accumulate(items.begin(), items.end(), .0);
  };
  const auto complex = value.to<phi::dtype::complex<double>>();
  double total = 0;
  for (const Scalar& item : values) total += item.to<double>();
  const std::vector<double> all{complex.real,
                                complex.imag,
                                static_cast<double>(value.dtype()),
                                small.to<double>(),
                                big.to<double>(),
                                real.to<double>(),
                                flag.to<double>(),
                                total,
                                sum(sizes.GetData()),
                                sum(flags),
                                sum(reals),
                                static_cast<double>(dtype),
                                1.0 * (layout == phi::DataLayout::NHWC),
                                1.0 * (place == phi::CPUPlace()),
                                1.0 * ring_id};
  std::copy(all.begin(), all.end(), dev_ctx.template Alloc<double>(seen));
}
PADDLE_EXT_INSTANTIATE(ReportKernel);

template <typename T, typename Context>
void FilledKernel(const Context& dev_ctx, const Scalar& value, DenseTensor* out) {
  std::fill_n(dev_ctx.template Alloc<T>(out), out->numel(), value.to<T>());
}
PADDLE_EXT_INSTANTIATE(FilledKernel);

template <typename T, typename Context>
void ConvertedKernel(const Context& dev_ctx, const DenseTensor& x, DenseTensor* out) {
  T* result = dev_ctx.template Alloc<T>(out);
  if (x.dtype() == phi::DataType::FLOAT32) std::copy_n(x.data<float>(), x.numel(), result);
  if (x.dtype() == phi::DataType::FLOAT64) std::copy_n(x.data<double>(), x.numel(), result);
  if (x.dtype() == phi::DataType::INT32) std::copy_n(x.data<int>(), x.numel(), result);
}
PADDLE_EXT_INSTANTIATE(ConvertedKernel);

void SumInferMeta(const MetaTensor& a, const MetaTensor& b, const MetaTensor& /*b_again*/,
                  int double_bytes, MetaTensor* out) {
  const MetaTensor& given = a ? a : b;
  const bool is_double = static_cast<int>(phi::SizeOf(given.dtype())) == double_bytes;
  out->set_dims(given.dims());
  out->set_dtype(is_double ? phi::DataType::COMPLEX128 : phi::DataType::COMPLEX64);
}

template <typename T, typename Context>
void ImaginaryKernel(const Context& dev_ctx, const paddle::optional<DenseTensor>& a,
                     const paddle::optional<DenseTensor>& b, DenseTensor* out) {
  const auto* given = (a ? *a : *b).template data<decltype(T::real)>();
  T* result = dev_ctx.template Alloc<T>(out);
  for (int64_t i = 0; i < out->numel(); ++i) result[i] = T(0, given[i]);
}
PADDLE_EXT_INSTANTIATE(ImaginaryKernel);

template <typename T, typename Context>
void PiecesKernel(const Context& dev_ctx, const DenseTensor& x, const phi::IntArray& sections,
                  const Scalar& axis, std::vector<DenseTensor*> out) {
  phi::SplitKernel<T>(dev_ctx, x, sections, axis, std::move(out));
}
PADDLE_EXT_INSTANTIATE(PiecesKernel);

template <typename T, typename Context>
void JoinedKernel(const Context& dev_ctx, const std::vector<const DenseTensor*>& x,
                  const Scalar& axis, DenseTensor* out) {
  phi::ConcatKernel<T>(dev_ctx, x, axis, out);
}
PADDLE_EXT_INSTANTIATE(JoinedKernel);

template <typename T, typename Context>
void SlicesKernel(const Context& dev_ctx, const DenseTensor& x, int axis,
                  std::vector<DenseTensor*> out) {
  phi::UnbindKernel<T>(dev_ctx, x, axis, std::move(out));
}
PADDLE_EXT_INSTANTIATE(SlicesKernel);

// NOLINTNEXTLINE(performance-unnecessary-value-param): phi passes lists of outputs by value
void ChunksInferMeta(const MetaTensor& x, std::vector<MetaTensor*> out) {
  for (MetaTensor* item : out) paddle_ext::meta::SetLike(item, x);
}

template <typename T, typename Context>
void ChunksKernel(const Context& dev_ctx, const DenseTensor& x, double step,
                  std::vector<DenseTensor*> out) {
  for (size_t k = 0; k < out.size(); ++k) {
    T* result = dev_ctx.template Alloc<T>(out[k]);
    for (int64_t i = 0; i < x.numel(); ++i)
      result[i] = x.data<T>()[i] + step * static_cast<double>(k);
  }
}
PADDLE_EXT_INSTANTIATE(ChunksKernel);

template <typename T, typename Context>
void CubeKernel(const Context& dev_ctx, const DenseTensor& x, const Scalar& gain,
                DenseTensor* out) {
  std::transform(x.data<T>(), x.data<T>() + x.numel(), dev_ctx.template Alloc<T>(out),
                 [&](T value) { return gain.to<T>() * value * value * value; });
}
PADDLE_EXT_INSTANTIATE(CubeKernel);

template <typename T, typename Context>
void CubeGradKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& out_grad,
                    const Scalar& gain, int power, DenseTensor* x_grad) {
  std::transform(x.data<T>(), x.data<T>() + x.numel(), out_grad.data<T>(),
                 dev_ctx.template Alloc<T>(x_grad),
                 [&](T value, T grad) { return power * gain.to<T>() * value * value * grad; });
}
PADDLE_EXT_INSTANTIATE(CubeGradKernel);

template <typename T, typename Context>
void PlusKernel(const Context& dev_ctx, const DenseTensor& x, const DenseTensor& y,
                DenseTensor* out) {
  phi::AddKernel<T>(dev_ctx, x, y, out);
}
PADDLE_EXT_INSTANTIATE(PlusKernel);

// A view holds its input's data already.
template <typename T, typename Context>
void KeepKernel(const Context& /*dev_ctx*/, DenseTensor* /*view*/) {}
PADDLE_EXT_INSTANTIATE(KeepKernel);

template <typename T, typename Context>
void KeywordsKernel(const Context& dev_ctx, const DenseTensor& class_, const DenseTensor& new_,
                    float T_, const Scalar& this_, int template_, bool operator_,
                    DenseTensor* delete_) {
  T* result = dev_ctx.template Alloc<T>(delete_);
  for (int64_t i = 0; i < class_.numel(); ++i) {
    result[i] = template_ * class_.data<T>()[i] + this_.to<T>() * new_.data<T>()[i];
    if (operator_) result[i] += T_;
  }
}
PADDLE_EXT_INSTANTIATE(KeywordsKernel);

}  // namespace probe_ops
