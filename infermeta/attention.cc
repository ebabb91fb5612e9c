#include "generated/infer_meta.h"

namespace ext_ops {
namespace {

using paddle_ext::Fail;
using paddle_ext::meta::Show;

// Each is -1 while it is unknown.
struct HeadSizes {
  int64_t batch;
  int64_t heads;
  int64_t length;
  int64_t size;
};

bool MayAgree(int64_t a, int64_t b) { return a == b || a < 0 || b < 0; }

HeadSizes SizesOf(const char* name, const phi::MetaTensor& x, int head_axis) {
  const phi::DDim dims = x.dims();
  if (dims.size() != 4) Fail(name, " must have 4 dimensions, but has shape ", Show(dims));
  if (head_axis != 1 && head_axis != 2) Fail("head_axes must hold 1 or 2, got ", head_axis);
  return {dims[0], dims[head_axis], dims[3 - head_axis], dims[3]};
}

// [batch, heads, queries, keys]
std::vector<int64_t> ScoresShape(const phi::MetaTensor& q, const phi::MetaTensor& k,
                                 const std::vector<int>& head_axes) {
  if (head_axes.size() != 4) Fail("head_axes must have 4 items, got ", head_axes.size());
  const HeadSizes queries = SizesOf("q", q, head_axes[0]);
  const HeadSizes keys = SizesOf("k", k, head_axes[1]);
  if (!MayAgree(queries.batch, keys.batch) || !MayAgree(queries.size, keys.size)) {
    Fail("q and k must agree in their first and last sizes, but have shapes ", Show(q.dims()),
         " and ", Show(k.dims()));
  }
  if (queries.heads > 0 && (keys.heads == 0 || queries.heads % keys.heads != 0)) {
    Fail("the ", queries.heads, " heads of q are not a multiple of the ", keys.heads, " of k");
  }
  return {queries.batch < 0 ? keys.batch : queries.batch, queries.heads, queries.length,
          keys.length};
}

std::vector<int64_t> PackedShape(std::vector<int64_t> scores) {
  if (scores[3] >= 0) scores[3] = (scores[3] + 7) / 8;
  return scores;
}

void CheckAttentionMask(const phi::MetaTensor& mask, const std::vector<int64_t>& scores) {
  if (mask.dtype() != phi::DataType::BOOL && mask.dtype() != phi::DataType::FLOAT32) {
    Fail<paddle_ext::TypeError>("mask must be bool or float32, but is ", Show(mask.dtype()));
  }
  const phi::DDim dims = mask.dims();
  bool fits = dims.size() <= 4;
  for (int i = 0; fits && i < dims.size(); ++i) {
    fits = dims[i] == 1 || MayAgree(dims[i], scores[4 - dims.size() + i]);
  }
  if (fits) return;
  Fail("mask has shape ", Show(dims), ", which does not broadcast to [batch, heads, queries, keys]",
       " = ", Show(common::make_ddim(scores)));
}

std::vector<int64_t> CheckedResultShape(const phi::MetaTensor& q, const phi::MetaTensor& k,
                                        const phi::MetaTensor& v, const phi::MetaTensor& mask,
                                        const phi::MetaTensor& kept,
                                        const std::vector<int>& head_axes) {
  const std::vector<int64_t> scores = ScoresShape(q, k, head_axes);
  const HeadSizes keys = SizesOf("k", k, head_axes[1]);
  const HeadSizes values = SizesOf("v", v, head_axes[2]);
  if (!MayAgree(scores[0], values.batch) || !MayAgree(keys.heads, values.heads) ||
      !MayAgree(keys.length, values.length)) {
    Fail("k and v may differ only in their last size, but have shapes ", Show(k.dims()), " and ",
         Show(v.dims()));
  }
  if (mask) CheckAttentionMask(mask, scores);
  const phi::DDim packed = common::make_ddim(PackedShape(scores));
  if (kept && !paddle_ext::meta::MayEqual(kept.dims(), packed)) {
    Fail("kept has shape ", Show(kept.dims()), ", but must have ", Show(packed));
  }
  const int axis = head_axes[3];
  if (axis != 1 && axis != 2) Fail("head_axes must hold 1 or 2, got ", axis);
  return {scores[0], scores[axis], scores[3 - axis], values.size};
}

}  // namespace

void AttentionInferMeta(const phi::MetaTensor& q, const phi::MetaTensor& k,
                        const phi::MetaTensor& v, const phi::MetaTensor& mask,
                        const phi::MetaTensor& kept, const std::vector<int>& head_axes,
                        phi::MetaTensor* out) {
  paddle_ext::meta::Set(out, q.dtype(), CheckedResultShape(q, k, v, mask, kept, head_axes));
}

void CheckAttentionGrad(const phi::MetaTensor& q, const phi::MetaTensor& k,
                        const phi::MetaTensor& v, const phi::MetaTensor& mask,
                        const phi::MetaTensor& kept, const phi::MetaTensor& out_grad,
                        const std::vector<int>& head_axes) {
  const phi::DDim out = common::make_ddim(CheckedResultShape(q, k, v, mask, kept, head_axes));
  if (paddle_ext::meta::MayEqual(out_grad.dims(), out)) return;
  Fail("out_grad has shape ", Show(out_grad.dims()), ", but the result has ", Show(out));
}

void AttentionDropoutInferMeta(const phi::MetaTensor& q, const phi::MetaTensor& k,
                               const std::vector<int>& head_axes, phi::MetaTensor* kept) {
  paddle_ext::meta::Set(kept, phi::DataType::UINT8, PackedShape(ScoresShape(q, k, head_axes)));
}

}  // namespace ext_ops
