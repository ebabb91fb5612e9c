#include "runtime/op/rules.h"

#include <algorithm>
#include <array>

namespace paddle_ext::rules {
namespace {

Size Checked(Size a, const char* sign, Size b, __int128 exact) {
  if (!a || !b) return {};
  if (exact != static_cast<int64_t>(exact)) Fail(*a, sign, *b, " is too large for a size");
  return static_cast<int64_t>(exact);
}

template <typename Choose>
Size Extreme(std::initializer_list<Size> sizes, Choose choose) {
  Size best = *sizes.begin();
  for (const Size& size : sizes) best = best && size ? Size(choose(*best, *size)) : Size();
  return best;
}

class ShapeBuilder {
 public:
  explicit ShapeBuilder(const char* source) : source_(source) {}

  void Add(Size size) {
    if (size && *size < 0) Fail(source_, " has a negative dimension, ", *size);
    if (rank_ == phi::DDim::kMaxRank) Fail(source_, " has more than ", rank_, " dimensions");
    dims_[rank_++] = *size;
  }
  Shape Build() const { return {source_, phi::DDim(dims_.data(), rank_)}; }

 private:
  const char* source_;
  std::array<int64_t, phi::DDim::kMaxRank> dims_{};
  int rank_ = 0;
};

// Counted from the last axis, and 1 beyond the first.
int64_t Trailing(const Shape& shape, int axis) {
  if (!shape.dims || axis > shape.dims->size()) return 1;
  return (*shape.dims)[shape.dims->size() - axis];
}

Size BroadcastAxis(std::initializer_list<Shape> shapes, int axis) {
  const Shape* decisive = nullptr;
  int64_t otherwise = 1;  // or the one unknown size, or -1 for several
  for (const Shape& shape : shapes) {
    const int64_t dim = Trailing(shape, axis);
    if (dim < 0) otherwise = otherwise == 1 || otherwise == dim ? dim : -1;
    if (dim < 0 || dim == 1) continue;
    if (decisive != nullptr && Trailing(*decisive, axis) != dim) {
      Fail("cannot broadcast ", decisive->source, " = ", Show(*decisive), " with ", shape.source,
           " = ", Show(shape));
    }
    decisive = &shape;
  }
  if (decisive != nullptr) return Trailing(*decisive, axis);  // an unknown size is that, or 1
  return Size::OfDim(otherwise);
}

}  // namespace

Size operator-(Size a) { return Size(0) - a; }
Size operator+(Size a, Size b) { return Checked(a, " + ", b, __int128{*a} + *b); }
Size operator-(Size a, Size b) { return Checked(a, " - ", b, __int128{*a} - *b); }
Size operator*(Size a, Size b) { return Checked(a, " * ", b, __int128{*a} * *b); }

Size operator/(Size a, Size b) {
  if (b && *b == 0) Fail("a shape rule divides ", Show(a), " by zero");
  if (!a || !b) return {};
  if (*b == -1) return -a;  // the one quotient that can overflow
  return *a / *b - static_cast<int64_t>(*a % *b != 0 && (*a < 0) != (*b < 0));
}

Size operator%(Size a, Size b) { return a - a / b * b; }

Size Min(std::initializer_list<Size> sizes) {
  return Extreme(sizes, [](int64_t a, int64_t b) { return std::min(a, b); });
}

Size Max(std::initializer_list<Size> sizes) {
  return Extreme(sizes, [](int64_t a, int64_t b) { return std::max(a, b); });
}

int Position(const char* source, int64_t index, int64_t length) {
  if (index < -length || index >= length) {
    Fail(source, "[", index, "] does not exist, as ", source, " has length ", length);
  }
  return static_cast<int>(index < 0 ? index + length : index);
}

Size Shape::operator[](Size index) const {
  if (!dims || !index) return {};
  if (*index < -dims->size() || *index >= dims->size()) {
    Fail(source, "[", *index, "] does not exist, as ", source, " = ", Show(*this));
  }
  return Size::OfDim((*dims)[Position(source, *index, dims->size())]);
}

Shape Shape::Slice(const char* slice, Size begin, Size end) const {
  if (!dims) return {slice, std::nullopt};
  const int64_t rank = dims->size();
  const auto clamp = [rank](int64_t at) {
    return static_cast<int>(std::clamp<int64_t>(at < 0 ? at + rank : at, 0, rank));
  };
  ShapeBuilder shape(slice);
  for (int i = clamp(begin.Or(0)); i < clamp(end.Or(rank)); ++i) {
    shape.Add(Size::OfDim((*dims)[i]));
  }
  return shape.Build();
}

Shape ShapeOf(const char* source, const phi::MetaTensor& x) {
  if (!x) return {source, std::nullopt};
  return {source, x.dims()};
}

Shape ShapeOf(const char* source, const std::vector<int64_t>& sizes) {
  ShapeBuilder shape(source);
  for (const int64_t size : sizes) shape.Add(size);
  return shape.Build();
}

Shape Join(const char* source, std::initializer_list<Part> parts) {
  ShapeBuilder shape(source);
  for (const Part& part : parts) {
    if (part.shape == nullptr) {
      shape.Add(part.size);
      continue;
    }
    const std::optional<phi::DDim> dims = part.shape->dims;
    if (!dims) return {source, std::nullopt};
    for (int i = 0; i < dims->size(); ++i) shape.Add(Size::OfDim((*dims)[i]));
  }
  return shape.Build();
}

Shape Broadcast(const char* source, std::initializer_list<Shape> shapes) {
  int rank = 0;
  for (const Shape& shape : shapes) rank = std::max(rank, shape.dims ? shape.dims->size() : 0);
  ShapeBuilder shape(source);
  for (int axis = rank; axis > 0; --axis) shape.Add(BroadcastAxis(shapes, axis));
  return shape.Build();
}

Size Ndim(const Shape& shape) { return shape.dims ? Size(shape.dims->size()) : Size(); }

Size Numel(const Shape& shape) {
  if (!shape.dims) return {};
  Size numel = 1;
  for (int i = 0; i < shape.dims->size(); ++i) numel = numel * Size::OfDim((*shape.dims)[i]);
  return numel;
}

void Set(phi::MetaTensor* out, phi::DataType dtype, const Shape& shape) {
  if (out == nullptr || !shape.dims) return;
  Numel(shape);  // which refuses a shape whose product overflows
  out->set_dims(*shape.dims);
  out->set_dtype(dtype);
}

void SizedByKernel::Check() const {
  if (output_ == nullptr) return;
  const phi::DDim& dims = output_->dims();
  if (Numel({name_, dims}) && meta::MayEqual(dims, ruled_)) return;
  Fail<std::runtime_error>("the kernel left ", name_, " with shape ", Show(dims),
                           ", but its rule gives ", Show(ruled_),
                           "; call Resize with a size in place of each -1, before Alloc");
}

std::string Show(Size size) { return size ? std::to_string(*size) : "unknown"; }

std::string Show(const Shape& shape) { return shape.dims ? Show(*shape.dims) : "None"; }

}  // namespace paddle_ext::rules
