#include "infermeta/layer_weights.h"

#include "generated/infer_meta.h"
#include "infermeta/axis.h"

namespace ext_ops {
namespace {

namespace meta = paddle_ext::meta;
using paddle_ext::Fail;

int64_t SegmentBytes(const meta::TensorList& tensors, const std::vector<int>& axes,
                     const std::vector<int64_t>& lengths, int nranks) {
  const LayerLayout layout(ShapesOf(tensors), axes, lengths, nranks);
  const phi::DataType dtype = tensors[0]->dtype();
  for (const phi::MetaTensor* tensor : tensors) {
    if (tensor->dtype() != dtype) {
      Fail<paddle_ext::TypeError>("the tensors must have one dtype, but have ", meta::Show(dtype),
                                  " and ", meta::Show(tensor->dtype()));
    }
  }
  return layout.segment * static_cast<int64_t>(phi::SizeOf(dtype));
}

void RequireBytes(const phi::MetaTensor& buffer, int64_t bytes) {
  if (buffer.dtype() != phi::DataType::UINT8 || meta::Numel(buffer) != bytes) {
    Fail("buffer must be uint8[", bytes, "], but is ", meta::Show(buffer.dtype()),
         meta::Show(buffer.dims()));
  }
}

}  // namespace

LayerLayout::LayerLayout(const std::vector<phi::DDim>& shapes, const std::vector<int>& axes,
                         const std::vector<int64_t>& lengths, int nranks)
    : ranks(nranks) {
  if (shapes.empty() || axes.size() != shapes.size() || lengths.size() != shapes.size()) {
    Fail("there must be at least one tensor, with an axis and a length for each");
  }
  for (size_t i = 0; i < shapes.size(); ++i) {
    const phi::DDim& dims = shapes[i];
    if (nranks < 1 || lengths[i] < nranks) {
      Fail("cannot cut a length of ", lengths[i], " into ", nranks, " pieces");
    }
    const int axis = ResolveAxis("axis", axes[i], dims);
    WeightCut& cut = cuts.emplace_back(WeightCut{1, lengths[i], 1, segment});
    for (int other = 0; other < dims.size(); ++other) {
      if (dims[other] < 1) Fail("the shape ", meta::Show(dims), " is empty or not fully known");
      if (other != axis) (other < axis ? cut.outer : cut.inner) *= dims[other];
    }
    segment += cut.outer * Length(cut, 0) * cut.inner;
  }
}

void FetchWeightsInferMeta(const meta::TensorList& pieces, const std::vector<int>& axes,
                           const std::vector<int64_t>& lengths, int nranks,
                           phi::MetaTensor* buffer) {
  meta::Set(buffer, phi::DataType::UINT8, {nranks * SegmentBytes(pieces, axes, lengths, nranks)});
}

void ReceiveWeightsInferMeta(const phi::MetaTensor& buffer, const meta::TensorList& pieces,
                             const std::vector<int>& axes, const std::vector<int64_t>& lengths,
                             int nranks, std::vector<phi::MetaTensor*> weights) {
  RequireBytes(buffer, nranks * SegmentBytes(pieces, axes, lengths, nranks));
  for (size_t i = 0; i < weights.size(); ++i) {
    phi::DDim dims = pieces[i]->dims();
    dims[ResolveAxis("axis", axes[i], dims)] = lengths[i];
    meta::Set(weights[i], pieces[i]->dtype(), common::vectorize(dims));
  }
}

void SendGradientsInferMeta(const meta::TensorList& gradients, const std::vector<int>& axes,
                            const std::vector<int64_t>& lengths, int nranks,
                            phi::MetaTensor* buffer) {
  meta::Set(buffer, phi::DataType::UINT8, {SegmentBytes(gradients, axes, lengths, nranks)});
  for (size_t i = 0; i < gradients.size(); ++i) {
    const phi::DDim dims = gradients[i]->dims();
    if (dims[ResolveAxis("axis", axes[i], dims)] != lengths[i]) {
      Fail("gradients[", i, "] has shape ", meta::Show(dims), ", but axis ", axes[i],
           " should have length ", lengths[i]);
    }
  }
}

void ReceiveGradientsInferMeta(const phi::MetaTensor& buffer, const meta::TensorList& pieces,
                               const std::vector<int>& axes, const std::vector<int64_t>& lengths,
                               int nranks, std::vector<phi::MetaTensor*> gradients) {
  RequireBytes(buffer, SegmentBytes(pieces, axes, lengths, nranks));
  for (size_t i = 0; i < gradients.size(); ++i) meta::SetLike(gradients[i], *pieces[i]);
}

}  // namespace ext_ops
