// What the size of a list output, such as `{num}` or `{x.dims()[axis]}`, compiles to.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paddle_ext {

struct Call;
struct SlotDef;

// A call's arguments, by name.
class Sizes {
 public:
  Sizes(const Call& call, const SlotDef& output) : call_(call), output_(output) {}

  // The output's length. Throws unless it is a sensible one.
  size_t Compute() const;

  int64_t Integer(const char* attribute) const;
  int64_t Length(const char* list) const;
  int64_t Rank(const char* input) const;
  int64_t Dim(const char* input, int64_t axis) const;

  // As C++ computes them, but with an error for what it leaves undefined.
  static int64_t Quotient(int64_t a, int64_t b);
  static int64_t Remainder(int64_t a, int64_t b);

 private:
  const Call& call_;
  const SlotDef& output_;
};

}  // namespace paddle_ext
