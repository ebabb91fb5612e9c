// What a spec's InferMeta rules compile to. While a graph is built a size may be unknown: whatever
// is computed from it is unknown too, and breaks no check until the op runs.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "runtime/op/meta.h"

namespace paddle_ext::rules {

// An integer that may be unknown.
class Size {
 public:
  Size() = default;
  // NOLINTNEXTLINE(misc-explicit-constructor): rules mix sizes with plain integers
  Size(int64_t value) : value_(value), known_(true) {}

  // An unknown one keeps its negative number, which may stand for a symbol.
  static Size OfDim(int64_t dim) {
    Size size(dim);
    size.known_ = dim >= 0;
    return size;
  }

  explicit operator bool() const { return known_; }
  int64_t operator*() const { return value_; }
  int64_t Or(int64_t other) const { return known_ ? value_ : other; }

 private:
  int64_t value_ = -1;
  bool known_ = false;
};

Size operator-(Size a);
Size operator+(Size a, Size b);
Size operator-(Size a, Size b);
Size operator*(Size a, Size b);
// These two round down, as Python's do.
Size operator/(Size a, Size b);
Size operator%(Size a, Size b);
Size Min(std::initializer_list<Size> sizes);
Size Max(std::initializer_list<Size> sizes);

struct Shape {
  const char* source;             // the rule's own words for it
  std::optional<phi::DDim> dims;  // none for an absent input

  Size operator[](Size index) const;
  // As Python slices. An end that is not given is `Size()`.
  Shape Slice(const char* slice, Size begin, Size end) const;
};

// An item of a list of dimensions: one size, or a shape that is spliced in.
struct Part {
  // NOLINTBEGIN(misc-explicit-constructor): so that a list reads as the rule does
  Part(Size one) : size(one) {}
  Part(int64_t one) : size(one) {}
  Part(const Shape& many) : shape(&many) {}
  // NOLINTEND(misc-explicit-constructor)

  Size size;
  const Shape* shape = nullptr;
};

Shape ShapeOf(const char* source, const phi::MetaTensor& x);
Shape Join(const char* source, std::initializer_list<Part> parts);
// Leaves out the shapes of absent inputs.
Shape Broadcast(const char* source, std::initializer_list<Shape> shapes);
Size Ndim(const Shape& shape);
Size Numel(const Shape& shape);

// A list attribute, as a shape and by item.
Shape ShapeOf(const char* source, const std::vector<int64_t>& sizes);
inline Shape ShapeOf(const char* source, const std::vector<int>& sizes) {
  return ShapeOf(source, std::vector<int64_t>(sizes.begin(), sizes.end()));
}
int Position(const char* source, int64_t index, int64_t length);
template <typename Integer>
Size Item(const char* source, const std::vector<Integer>& list, Size index) {
  return index ? Size(list[Position(source, *index, meta::Len(list))]) : Size();
}

// Whether `compare` can still hold once everything is known. It does not for NaN.
template <typename A, typename Compare, typename B>
bool May(const A& a, Compare compare, const B& b) {
  if constexpr (std::is_same_v<A, Size>) {
    return !a || May(*a, compare, b);
  } else if constexpr (std::is_same_v<B, Size>) {
    return !b || May(a, compare, *b);
  } else if constexpr (std::is_same_v<A, Shape>) {
    return !a.dims || !b.dims || meta::MayEqual(*a.dims, *b.dims);
  } else if constexpr (std::is_same_v<A, phi::DataType>) {
    return compare(a, b);
  } else {
    using Common = std::common_type_t<A, B>;
    return compare(static_cast<Common>(a), static_cast<Common>(b));
  }
}

void Set(phi::MetaTensor* out, phi::DataType dtype, const Shape& shape);

// Around a kernel that sets some of an output's dimensions. Graphs rely on the others.
class SizedByKernel {
 public:
  SizedByKernel(const char* name, const phi::TensorBase* output)
      : name_(name), output_(output), ruled_(output != nullptr ? output->dims() : phi::DDim()) {}

  // Throws unless the shape is complete, and one that the rule allows.
  void Check() const;

 private:
  const char* name_;
  const phi::TensorBase* output_;
  phi::DDim ruled_;
};

using meta::Show;
std::string Show(Size size);
std::string Show(const Shape& shape);
template <typename Integer>
std::string Show(const std::vector<Integer>& list) {
  std::string items;
  for (const Integer item : list) items += Concat(items.empty() ? "" : ", ", item);
  return "[" + items + "]";
}

}  // namespace paddle_ext::rules
