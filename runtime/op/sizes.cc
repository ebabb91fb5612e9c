#include "runtime/op/sizes.h"

#include <algorithm>
#include <string_view>
#include <vector>

#include "kernels/base/errors.h"
#include "runtime/op/call.h"
#include "runtime/op/rules.h"

namespace paddle_ext {
namespace {

constexpr int64_t kLongestList = 1 << 20;

template <typename Def>
size_t Find(const std::vector<Def>& defs, std::string_view name) {
  const auto is_named = [&](const Def& def) { return def.name == name; };
  return std::find_if(defs.begin(), defs.end(), is_named) - defs.begin();
}

const phi::DDim& DimsOf(const Call& call, const char* input) {
  const auto& tensors = call.inputs.at(Find(call.op.inputs, input));
  if (tensors.empty()) Fail(input, " is missing");
  return tensors[0]->dims();
}

}  // namespace

size_t Sizes::Compute() const {
  const int64_t size = output_.size(*this);
  if (size < (output_.Is(kOptional) ? 0 : 1) || size > kLongestList) {
    Fail(output_.name, " would have ", size, " tensors, but a list has 1 to ", kLongestList);
  }
  return size;
}

int64_t Sizes::Integer(const char* attribute) const {
  const size_t index = Find(call_.op.attributes, attribute);
  AttrDef as_scalar = call_.op.attributes.at(index);
  as_scalar.form = AttrForm::kScalar;
  const auto value = paddle::get<phi::Scalar>(Decode(as_scalar, call_.attributes[index]));
  const phi::DataType dtype = value.dtype();
  if (dtype == phi::DataType::FLOAT64 || dtype == phi::DataType::COMPLEX128) {
    Fail<TypeError>(attribute, " gives the length of ", output_.name, ", so it must be an int");
  }
  return value.to<int64_t>();
}

int64_t Sizes::Length(const char* list) const {
  if (const size_t slot = Find(call_.op.inputs, list); slot < call_.inputs.size()) {
    return meta::Len(call_.inputs[slot]);
  }
  const size_t index = Find(call_.op.attributes, list);
  return VisitAttrType(call_.op.attributes.at(index).type, [&](auto* tag) -> int64_t {
    using T = Tagged<decltype(tag)>;
    if constexpr (kIsVector<T>) return meta::Len(paddle::get<T>(call_.attributes[index]));
    return 1;
  });
}

int64_t Sizes::Rank(const char* input) const { return DimsOf(call_, input).size(); }

int64_t Sizes::Dim(const char* input, int64_t axis) const {
  const phi::DDim& dims = DimsOf(call_, input);
  if (axis < 0 || axis >= dims.size()) {
    Fail(input, " has shape ", meta::Show(dims), ", and so no axis ", axis);
  }
  const int64_t dim = dims[static_cast<int>(axis)];
  if (dim < 0) {
    Fail("axis ", axis, " of ", input, " gives the length of ", output_.name,
         ", so its size must be known while the graph is built");
  }
  return dim;
}

int64_t Sizes::Quotient(int64_t a, int64_t b) {
  if (b == 0) Fail("the length of a list divides ", a, " by zero");
  return b == -1 ? *-rules::Size(a) : a / b;
}

int64_t Sizes::Remainder(int64_t a, int64_t b) { return a - Quotient(a, b) * b; }

}  // namespace paddle_ext
