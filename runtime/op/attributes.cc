// Paddle's two executors, its translator and its savers each know a different part of phi's
// attribute types. So graphs store only the plain types, which all of them know, and a kernel's
// Scalar, IntArray or DataType is made from those. python/paddle_ext/_dispatch/stored.py writes
// them.
#include <charconv>
#include <clocale>
#include <complex>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <vector>

#include "kernels/base/errors.h"
#include "runtime/op/call.h"

namespace paddle_ext {
namespace {

using Strings = std::vector<std::string>;

[[noreturn]] void Refuse(const AttrDef& def, const std::string& text, const char* expected) {
  Fail(def.name, " is '", text, "', which is not ", expected);
}

template <typename Integer>
bool ReadInteger(const std::string& text, Integer* value) {
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, *value);
  return result.ec == std::errc() && result.ptr == end;
}

double ToDouble(const AttrDef& def, const std::string& text) {
  static auto* const kPlain = newlocale(LC_ALL_MASK, "C", nullptr);  // with no decimal comma
  char* end = nullptr;
  const double value = strtod_l(text.c_str(), &end, kPlain);
  if (text.empty() || *end != '\0') Refuse(def, text, "a number");
  return value;
}

// As Python prints a bool, an int or a float. A complex number is its two parts, with a comma.
phi::Scalar ToScalar(const AttrDef& def, const std::string& text) {
  if (text == "True" || text == "False") return text == "True";
  if (int64_t integer = 0; ReadInteger(text, &integer)) return integer;
  const size_t comma = text.find(',');
  if (comma == std::string::npos) return ToDouble(def, text);
  return std::complex<double>(ToDouble(def, text.substr(0, comma)),
                              ToDouble(def, text.substr(comma + 1)));
}

phi::Scalar ToScalar(const AttrDef& def, const phi::Attribute& stored) {
  if (def.type == AttrType::kBool) return paddle::get<bool>(stored);
  if (def.type == AttrType::kInt) return paddle::get<int>(stored);
  if (def.type == AttrType::kLong) return paddle::get<int64_t>(stored);
  if (def.type == AttrType::kDouble) return paddle::get<double>(stored);
  return ToScalar(def, paddle::get<std::string>(stored));
}

phi::DataType ToDataType(const AttrDef& def, const std::string& text) {
  using Type = phi::DataType;
  if (text.empty()) return Type::UNDEFINED;
  for (const Type type :
       {Type::FLOAT32, Type::FLOAT64, Type::FLOAT16, Type::BFLOAT16, Type::INT64, Type::INT32,
        Type::INT16, Type::INT8, Type::UINT8, Type::BOOL, Type::COMPLEX64, Type::COMPLEX128}) {
    if (text == phi::DataTypeToString(type)) return type;
  }
#ifndef PADDLE_EXT_PADDLE2
  if (text == "float8_e4m3fn") return Type::FLOAT8_E4M3FN;
  if (text == "float8_e5m2") return Type::FLOAT8_E5M2;
#endif
  Refuse(def, text, "a dtype that ops can take");
}

phi::DataLayout ToDataLayout(const AttrDef& def, const std::string& text) {
  if (text.empty()) return phi::DataLayout::UNDEFINED;
  if (text == "NCHW") return phi::DataLayout::NCHW;
  if (text == "NHWC") return phi::DataLayout::NHWC;
  if (text == "NCDHW") return phi::DataLayout::NCDHW;
  if (text == "NDHWC") return phi::DataLayout::NDHWC;
  Refuse(def, text, "NCHW, NHWC, NCDHW or NDHWC");
}

phi::Place ToPlace(const AttrDef& def, const std::string& text) {
  if (text.empty()) return {};
  if (text == "cpu") return phi::CPUPlace();
  int8_t id = 0;
  if (text.rfind("gpu:", 0) == 0 && ReadInteger(text.substr(4), &id) && id >= 0) {
    return phi::GPUPlace(id);
  }
  Refuse(def, text, "'cpu' or 'gpu:N'");
}

template <typename Item>
std::vector<Item> Each(const AttrDef& def, const phi::Attribute& stored,
                       Item (*convert)(const AttrDef&, const std::string&)) {
  std::vector<Item> items;
  for (const std::string& text : paddle::get<Strings>(stored)) items.push_back(convert(def, text));
  return items;
}

}  // namespace

phi::Attribute Decode(const AttrDef& def, const phi::Attribute& stored) {
  switch (def.form) {
    case AttrForm::kScalar:
      return ToScalar(def, stored);
    case AttrForm::kScalars:
      return Each<phi::Scalar>(def, stored, ToScalar);
    case AttrForm::kIntArray:
      return phi::IntArray(paddle::get<std::vector<int64_t>>(stored));
    case AttrForm::kDataType:
      return ToDataType(def, paddle::get<std::string>(stored));
    case AttrForm::kDataLayout:
      return ToDataLayout(def, paddle::get<std::string>(stored));
    case AttrForm::kPlace:
      return ToPlace(def, paddle::get<std::string>(stored));
    case AttrForm::kBools: {
      const auto& flags = paddle::get<std::vector<int>>(stored);
      return std::vector<bool>(flags.begin(), flags.end());
    }
    case AttrForm::kDoubles:
      return Each<double>(def, stored, ToDouble);
    case AttrForm::kPlain:
      break;
  }
  return stored;
}

}  // namespace paddle_ext
