#include <algorithm>

#include "generated/infer_meta.h"
#include "kernels/loss/summary.h"

namespace ext_ops {

void LinearCrossEntropyInferMeta(const phi::MetaTensor& x, const phi::MetaTensor& weight,
                                 const phi::MetaTensor& label, const phi::MetaTensor& bias,
                                 bool transpose_weight, bool prepare_x, bool prepare_weight,
                                 phi::MetaTensor* loss, phi::MetaTensor* prepared_x,
                                 phi::MetaTensor* prepared_weight, phi::MetaTensor* prepared_bias) {
  using phi::DataType;
  if (label.dtype() != DataType::INT32 && label.dtype() != DataType::INT64) {
    paddle_ext::Fail<paddle_ext::TypeError>("label has dtype ",
                                            paddle_ext::meta::Show(label.dtype()),
                                            ", but it must be int32 or int64");
  }
  const auto set = [](phi::MetaTensor* output, const phi::DDim& dims, DataType dtype) {
    if (output == nullptr) return;
    output->set_dims(dims);
    output->set_dtype(dtype);
  };
  const DataType real = x.dtype() == DataType::FLOAT64 ? DataType::FLOAT64 : DataType::FLOAT32;
  set(loss, label.dims(), real);
  if (prepare_x) set(prepared_x, x.dims(), x.dtype());
  if (!prepare_weight) return;
  const int64_t rows =
      common::contain_unknown_dim(label.dims()) ? -1 : common::product(label.dims());
  const int64_t width = weight.dims()[transpose_weight ? 1 : 0];
  const int64_t classes = weight.dims()[transpose_weight ? 0 : 1];
  set(prepared_weight, {std::min(rows, width), classes}, real);
  if (bias) set(prepared_bias, {classes}, real);
}

void LogitsSummaryInferMeta(const phi::MetaTensor& x, const phi::MetaTensor& label,
                            phi::MetaTensor* summary) {
  auto shape = common::vectorize(label.dims());
  shape.push_back(paddle_ext::loss::kSummarySize);
  summary->set_dims(common::make_ddim(shape));
  summary->set_dtype(x.dtype() == phi::DataType::FLOAT64 ? x.dtype() : phi::DataType::FLOAT32);
}

}  // namespace ext_ops
