// The shapes that codegen/formula/shapes.py specifies, with unknown sizes too. Those are negative,
// may stand for symbols, and break no check until the op runs.
#include <algorithm>
#include <numeric>
#include <string>

#include "runtime/op/formula.h"
#include "runtime/op/rules.h"

namespace paddle_ext::formula {
namespace {

class Shapes {
 public:
  Shapes(const Signature& signature, const meta::TensorList& inputs)
      : signature_(signature), inputs_(inputs), givers_(signature.inputs.size(), -1) {
    std::vector<int> all(signature.inputs.size());
    std::iota(all.begin(), all.end(), 0);
    for (const int input : all) RequireDtype(*inputs[input], signature.inputs[input].name);
    for (const int input : all) TakeLastAxis(input);
    for (const std::vector<int>& group : signature.unstretched) RequireOneWhole(group);
    rows_ = RowsOf(all);
  }

  void RequireDtype(const phi::MetaTensor& tensor, const std::string& name) const {
    using phi::DataType;
    const DataType first = inputs_[0]->dtype();
    const DataType dtype = tensor.dtype();
    const bool is_narrow =
        dtype == DataType::FLOAT32 || dtype == DataType::FLOAT16 || dtype == DataType::BFLOAT16;
    if (first == DataType::FLOAT64 ? dtype == first : is_narrow) return;
    Fail<TypeError>(name, " has dtype ", meta::Show(dtype), ", but ", signature_.inputs[0].name,
                    " has ", meta::Show(first), "; cast all inputs to float64, or each to one of ",
                    "float32, float16 and bfloat16");
  }

  // As Paddle promotes: a 0-d tensor counts only among its like.
  phi::DataType DtypeOf(const Tensor& output) const {
    const bool is_0d = Are0d(output.sources);
    phi::DataType dtype = phi::DataType::UNDEFINED;
    for (const int input : output.sources) {
      if (!is_0d && Rank(input) == 0) continue;
      const phi::DataType own = inputs_[input]->dtype();
      dtype = dtype == phi::DataType::UNDEFINED || dtype == own ? own : phi::DataType::FLOAT32;
    }
    return dtype;
  }

  phi::DDim DimsOf(const Tensor& output) const {
    std::vector<int64_t> dims = RowsOf(output.sources);
    for (size_t axis = 1; axis <= rows_.size(); ++axis) {
      const int64_t own = axis <= dims.size() ? dims[dims.size() - axis] : 1;
      const int64_t all = rows_[rows_.size() - axis];
      if (own < 0 || all < 0 || own == all) continue;
      Fail("all outputs must have the same rows, but those of ", output.name, " are ",
           meta::Show(common::make_ddim(dims)), " and the inputs broadcast to ",
           meta::Show(common::make_ddim(rows_)), "; expand an input of ", output.name);
    }
    const int64_t last = LastOf(output);
    if (last != 1 || !Are0d(output.sources)) dims.push_back(last);
    return common::make_ddim(dims);
  }

 private:
  int Rank(int input) const { return inputs_[input]->dims().size(); }
  int64_t Last(int input) const {
    return Rank(input) == 0 ? 1 : inputs_[input]->dims()[Rank(input) - 1];
  }
  Length LengthOf(int input) const { return signature_.inputs[input].length; }
  bool Are0d(const std::vector<int>& inputs) const {
    return std::all_of(inputs.begin(), inputs.end(), [&](int input) { return Rank(input) == 0; });
  }
  std::string Show(int input) const {
    return Concat("shape(", signature_.inputs[input].name,
                  ") = ", meta::Show(inputs_[input]->dims()));
  }

  // Negative if no input has shown it.
  int64_t Known(Length length) const {
    const int giver = givers_[length.size];
    return giver < 0 ? -1 : Last(giver) / LengthOf(giver).pieces * length.pieces;
  }

  void TakeLastAxis(int input) {
    const int64_t last = Last(input);
    const Length length = LengthOf(input);
    if (last < 0 || last == 1) return;
    if (last % length.pieces != 0) FailToDivide(input);
    int& giver = givers_[length.size];
    if (giver < 0) giver = input;
    if (last == Known(length)) return;
    Fail("the last axis of ", Show(input), " must be ", Known(length), " or 1, as ", Show(giver));
  }

  [[noreturn]] void FailToDivide(int input) const {
    Fail("the last axis of ", Show(input), " must be a multiple of ", LengthOf(input).pieces,
         ", as the formula has that many parts of it");
  }

  void RequireOneWhole(const std::vector<int>& group) const {
    if (std::any_of(group.begin(), group.end(), [&](int input) { return Last(input) != 1; })) {
      return;
    }
    const Length length = LengthOf(group[0]);
    if (Known(length) >= 0 && Known(length) != 1) {
      Fail("the last axis of ", Show(group[0]), " must be ", Known(length), ", as ",
           Show(givers_[length.size]), "; it is reduced, split, joined or returned, so expand it");
    }
    if (length.pieces != 1) FailToDivide(group[0]);
  }

  int64_t LastOf(const Tensor& output) const {
    const auto [size, pieces] = output.length;
    if (pieces == 0) return 1;
    if (givers_[size] >= 0) return Known(output.length);
    int64_t last = pieces;  // unless an unknown axis turns out to be longer than 1
    for (int input = 0; input < meta::Len(signature_.inputs); ++input) {
      if (LengthOf(input).size != size || Last(input) >= 0) continue;
      const bool is_same = LengthOf(input).pieces == pieces && (last > 0 || last == Last(input));
      last = is_same ? Last(input) : -1;
    }
    return last;
  }

  std::vector<int64_t> RowsOf(const std::vector<int>& inputs) const {
    phi::DDim rows = common::make_ddim(std::vector<int64_t>{});
    for (const int input : inputs) {
      const rules::Shape own = rules::ShapeOf("", *inputs_[input]).Slice("", 0, -1);
      try {
        rows = rules::Broadcast("", {rules::Shape{"", rows}, own}).dims.value_or(rows);
      } catch (const std::invalid_argument&) {
        std::string all;
        for (const int each : inputs) all += Concat(all.empty() ? "" : ", ", Show(each));
        Fail("cannot broadcast ", all);
      }
    }
    return common::vectorize(rows);
  }

  const Signature& signature_;
  const meta::TensorList& inputs_;
  std::vector<int> givers_;  // for each size, the first input that shows it
  std::vector<int64_t> rows_;
};

void RequireGradient(const Shapes& shapes, const Tensor& output, const phi::MetaTensor& gradient) {
  const std::string name = Concat(output.name, "_grad");
  shapes.RequireDtype(gradient, name);
  const phi::DDim dims = shapes.DimsOf(output);
  // Paddle's ops are lax about the axes of a single element, and of none.
  const int64_t numel = meta::Numel(gradient);
  const bool is_trivial = numel <= 1 && numel == common::product(dims);
  if (is_trivial || meta::MayEqual(gradient.dims(), dims)) return;
  Fail(name, " has shape ", meta::Show(gradient.dims()), ", but must be ", meta::Show(dims));
}

}  // namespace

void Infer(const Signature& signature, Direction direction, const meta::TensorList& inputs,
           const std::vector<phi::MetaTensor*>& outputs) {
  const Shapes shapes(signature, inputs);
  for (size_t i = 0; i < signature.outputs.size(); ++i) {
    const Tensor& output = signature.outputs[i];
    if (direction == Direction::kForward) {
      rules::Set(outputs[i], shapes.DtypeOf(output), {output.name, shapes.DimsOf(output)});
    } else if (const phi::MetaTensor& gradient = *inputs[signature.inputs.size() + i]) {
      RequireGradient(shapes, output, gradient);
    }
  }
  for (size_t i = 0; direction == Direction::kBackward && i < outputs.size(); ++i) {
    meta::SetLike(outputs[i], *inputs[i]);
  }
}

}  // namespace paddle_ext::formula
