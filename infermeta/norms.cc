#include "generated/infer_meta.h"
#include "infermeta/axis.h"

namespace ext_ops {
namespace {

namespace meta = paddle_ext::meta;
using paddle_ext::Fail;
using phi::DataType;
using phi::DDim;
using phi::MetaTensor;

// Whether `dims` could be `wanted` after some leading ones.
bool MayFit(const DDim& dims, const DDim& wanted) {
  std::vector<int64_t> padded = common::vectorize(wanted);
  padded.insert(padded.begin(), std::max(dims.size() - wanted.size(), 0), 1);
  return meta::MayEqual(dims, common::make_ddim(padded));
}

void CheckColumns(const char* name, const MetaTensor& columns, const MetaTensor& x, int axis) {
  if (!columns) return;
  const DataType dtype = columns.dtype();
  const bool wide = x.dtype() == DataType::FLOAT64;
  const bool narrow =
      dtype == DataType::FLOAT32 || dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16;
  if (wide ? dtype != DataType::FLOAT64 : !narrow) {
    Fail<paddle_ext::TypeError>(name, " has dtype ", meta::Show(dtype), ", but beside an x of ",
                                meta::Show(x.dtype()), " it must be ",
                                wide ? "float64" : "float32, float16 or bfloat16");
  }

  const DDim normalized = common::slice_ddim(x.dims(), axis, x.dims().size());
  const DDim flat = common::make_ddim(
      {common::contain_unknown_dim(normalized) ? -1 : common::product(normalized)});
  const DDim dims = columns.dims();
  if (MayFit(dims, normalized) || meta::MayEqual(dims, flat)) return;
  Fail(name, " has shape ", meta::Show(dims), ", but x of shape ", meta::Show(x.dims()),
       " is normalized from axis ", axis, " on, so it must be ", meta::Show(normalized),
       normalized.size() > 1 ? " or " + meta::Show(flat) : "");
}

}  // namespace

void CheckLayerNorm(const MetaTensor& x, const MetaTensor& scale, const MetaTensor& bias,
                    int begin_norm_axis) {
  const int axis = ResolveAxis("begin_norm_axis", begin_norm_axis, x.dims());
  CheckColumns("scale", scale, x, axis);
  CheckColumns("bias", bias, x, axis);
}

void CheckRmsNorm(const MetaTensor& x, const MetaTensor& scale, int begin_norm_axis) {
  CheckColumns("scale", scale, x, ResolveAxis("begin_norm_axis", begin_norm_axis, x.dims()));
}

}  // namespace ext_ops
