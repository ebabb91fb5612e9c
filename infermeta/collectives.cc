#include "infermeta/collectives.h"

#include "generated/infer_meta.h"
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

void Set(MetaTensor* out, const MetaTensor& x, const DDim& dims) {
  meta::Set(out, x.dtype(), common::vectorize(dims));
}

}  // namespace

int ResolveAxis(const char* name, int axis, const DDim& dims) {
  if (axis < -dims.size() || axis >= dims.size()) {
    Fail(name, " ", axis, " is out of range for shape ", meta::Show(dims));
  }
  return axis < 0 ? axis + dims.size() : axis;
}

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
  // 0-d tensors gather into a vector.
  const DDim dims = x.dims().size() == 0 ? common::make_ddim({1}) : x.dims();
  Set(out, x, Join(dims, "axis", axis, nranks));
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
