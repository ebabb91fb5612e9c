// Helpers for InferMeta functions, generated and hand-written. All accept absent tensors.
#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "kernels/base/errors.h"
#include "paddle/phi/common/int_array.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/meta_tensor.h"
#include "paddle/utils/optional.h"

namespace paddle_ext::meta {

using TensorList = std::vector<const phi::MetaTensor*>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

template <typename T>
int64_t Len(const std::vector<T>& list) {
  return static_cast<int64_t>(list.size());
}
inline int64_t Len(const paddle::optional<TensorList>& list) { return list ? Len(*list) : 0; }

inline phi::DataType Dtype(const phi::MetaTensor& x) {
  return x ? x.dtype() : phi::DataType::UNDEFINED;
}
inline phi::DDim Shape(const phi::MetaTensor& x) { return x ? x.dims() : common::make_ddim({-1}); }
inline int64_t Ndim(const phi::MetaTensor& x) { return Shape(x).size(); }
// -1 while a dimension is unknown.
int64_t Numel(const phi::MetaTensor& x);

// Whether the shapes could be equal once their unknown dimensions are known.
bool MayEqual(const phi::DDim& a, const phi::DDim& b);

void Set(phi::MetaTensor* out, phi::DataType dtype, const std::vector<int64_t>& dims);
void SetLike(phi::MetaTensor* out, const phi::MetaTensor& x);
void SetLike(const std::vector<phi::MetaTensor*>& out, const TensorList& x);
void SetLike(const std::vector<phi::MetaTensor*>& out, const paddle::optional<TensorList>& x);

// While one lives, this thread's unknown dimensions are the numbers of symbols. Generated code then
// calls no function that might pass one on for a size that is not the same.
class FollowingSymbols {
 public:
  FollowingSymbols();
  ~FollowingSymbols();
  FollowingSymbols(const FollowingSymbols&) = delete;
  FollowingSymbols& operator=(const FollowingSymbols&) = delete;

  static bool Now();
};

// Values as Python would print them.
std::string Show(const phi::DDim& dims);
std::string Show(phi::DataType dtype);
template <typename Number>
Number Show(Number value) {
  return value;
}

}  // namespace paddle_ext::meta
