#include "runtime/device/tensors.h"

#include "kernels/base/errors.h"
#include "runtime/abi/paddle_symbols.h"
#include "runtime/device/window.h"

namespace paddle_ext {

void PointInto(const phi::DenseTensor& flat, int64_t begin, const phi::DDim& dims,
               phi::DenseTensor* view) {
  const size_t element = phi::SizeOf(flat.dtype());
  const auto window =
      WindowOf(flat.Holder(), flat.offset() + begin * element, common::product(dims) * element);
  view->ShareDataWith(phi::DenseTensor(window, phi::DenseTensorMeta(flat.dtype(), dims)));
}

phi::DenseTensor Contiguous(const phi::DenseTensor& tensor) {
  return tensor.meta().is_contiguous() ? tensor : paddle::experimental::Trans2Contiguous(tensor);
}

Element ElementOf(phi::DataType dtype) {
  switch (dtype) {
    case phi::DataType::FLOAT16:
      return Element::kFloat16;
    case phi::DataType::BFLOAT16:
      return Element::kBFloat16;
    case phi::DataType::FLOAT32:
      return Element::kFloat32;
    case phi::DataType::FLOAT64:
      return Element::kFloat64;
    case phi::DataType::INT32:
      return Element::kInt32;
    case phi::DataType::INT64:
      return Element::kInt64;
    default:
      Fail<TypeError>("the kernels have no arithmetic for ", dtype);
  }
}

Span SpanOf(const phi::DenseTensor* tensor) {
  if (tensor == nullptr) return {};
  return {Mutable(tensor)->data(), tensor->numel(), ElementOf(tensor->dtype())};
}

}  // namespace paddle_ext
