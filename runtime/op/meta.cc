#include "runtime/op/meta.h"

namespace paddle_ext::meta {
namespace {

thread_local bool following_symbols = false;

}  // namespace

FollowingSymbols::FollowingSymbols() { following_symbols = true; }
FollowingSymbols::~FollowingSymbols() { following_symbols = false; }
bool FollowingSymbols::Now() { return following_symbols; }

int64_t Numel(const phi::MetaTensor& x) {
  const phi::DDim dims = Shape(x);
  int64_t numel = 1;
  for (int i = 0; i < dims.size(); ++i) {
    if (dims[i] < 0) return -1;
    if (__builtin_mul_overflow(numel, dims[i], &numel)) Fail("shape ", Show(dims), " is too large");
  }
  return numel;
}

bool MayEqual(const phi::DDim& a, const phi::DDim& b) {
  if (a.size() != b.size()) return false;
  for (int i = 0; i < a.size(); ++i) {
    if (a[i] >= 0 && b[i] >= 0 && a[i] != b[i]) return false;
  }
  return true;
}

void Set(phi::MetaTensor* out, phi::DataType dtype, const std::vector<int64_t>& dims) {
  if (out == nullptr) return;
  out->set_dims(common::make_ddim(dims));
  out->set_dtype(dtype);
}

void SetLike(phi::MetaTensor* out, const phi::MetaTensor& x) {
  // Setting a shape resets the strides, which would scramble a strided tensor updated in place.
  if (out == nullptr || !x || out->is_same_tensor(x)) return;
  if (x.dtype() == phi::DataType::UNDEFINED) return;
  out->set_dims(x.dims());
  out->set_dtype(x.dtype());
}

void SetLike(const std::vector<phi::MetaTensor*>& out, const TensorList& x) {
  for (size_t i = 0; i < out.size() && i < x.size(); ++i) SetLike(out[i], *x[i]);
}

void SetLike(const std::vector<phi::MetaTensor*>& out, const paddle::optional<TensorList>& x) {
  if (x) SetLike(out, *x);
}

std::string Show(const phi::DDim& dims) { return Concat("[", dims, "]"); }

std::string Show(phi::DataType dtype) {
  return dtype == phi::DataType::UNDEFINED ? "None" : phi::DataTypeToString(dtype);
}

}  // namespace paddle_ext::meta
