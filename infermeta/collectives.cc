#include "generated/infer_meta.h"
#include "infermeta/axis.h"
#include "kernels/comm/collective.h"

namespace ext_ops {
namespace {

namespace meta = paddle_ext::meta;
using paddle_ext::Fail;
using paddle_ext::Reduction;
using paddle_ext::comm::ParseReduction;
using phi::DDim;
using phi::MetaTensor;

DDim Split(DDim dims, const char* name, int axis, int nranks) {
  int64_t& length = dims[ResolveAxis(name, axis, dims)];
  if (length > 0 && length % nranks != 0) {
    Fail("cannot split ", name, " ", axis, " of shape ", meta::Show(dims), " evenly over ", nranks,
         " ranks");
  }
  if (length > 0) length /= nranks;
  return dims;
}

DDim Join(DDim dims, const char* name, int axis, int nranks) {
  int64_t& length = dims[ResolveAxis(name, axis, dims)];
  if (length > 0) length *= nranks;
  return dims;
}

// 0-d tensors gather into a vector.
DDim Gathered(const DDim& dims, int axis, int nranks) {
  return Join(dims.size() == 0 ? common::make_ddim({1}) : dims, "axis", axis, nranks);
}

void Set(MetaTensor* out, const MetaTensor& x, const DDim& dims) {
  meta::Set(out, x.dtype(), common::vectorize(dims));
}

}  // namespace

void CheckReduction(const std::string& reduction) { ParseReduction(reduction); }

void CheckDifferentiable(const std::string& reduction) {
  if (const Reduction parsed = ParseReduction(reduction);
      parsed != Reduction::kSum && parsed != Reduction::kMean) {
    Fail("only a sum or a mean over ranks has a gradient, not a ", reduction,
         ". Detach the input, or set stop_gradient on the result");
  }
}

void ReduceScatterInferMeta(const MetaTensor& x, int axis, const std::string& reduction, int nranks,
                            MetaTensor* out) {
  CheckReduction(reduction);
  Set(out, x, Split(x.dims(), "axis", axis, nranks));
}

void ReduceScatterGradInferMeta(const MetaTensor& out_grad, int axis, const std::string& reduction,
                                int nranks, MetaTensor* x_grad) {
  CheckDifferentiable(reduction);
  AllGatherInferMeta(out_grad, axis, nranks, x_grad);
}

void AllGatherInferMeta(const MetaTensor& x, int axis, int nranks, MetaTensor* out) {
  Set(out, x, Gathered(x.dims(), axis, nranks));
}

// The kernel sizes its work by `out_grad`, and its result by `x`.
void CheckAllGatherGrad(const MetaTensor& x, const MetaTensor& out_grad, int axis, int nranks) {
  const DDim gathered = Gathered(x.dims(), axis, nranks);
  // Paddle's ops are lax about the axes of a single element, and of none.
  const int64_t size = meta::Numel(out_grad);
  if ((size == 0 || size == 1) && size == common::product(gathered)) return;
  if (!meta::MayEqual(out_grad.dims(), gathered)) {
    Fail("out_grad has shape ", meta::Show(out_grad.dims()), ", but the result had ",
         meta::Show(gathered));
  }
}

void AllToAllInferMeta(const MetaTensor& x, int split_axis, int concat_axis, int nranks,
                       MetaTensor* out) {
  const DDim piece = Split(x.dims(), "split_axis", split_axis, nranks);
  Set(out, x, Join(piece, "concat_axis", concat_axis, nranks));
}

void AllToAllGradInferMeta(const MetaTensor& out_grad, int split_axis, int concat_axis, int nranks,
                           MetaTensor* x_grad) {
  // NOLINTNEXTLINE(readability-suspicious-call-argument): the gradient goes the other way
  AllToAllInferMeta(out_grad, concat_axis, split_axis, nranks, x_grad);
}

}  // namespace ext_ops
