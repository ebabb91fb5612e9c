// Converts attributes between phi's and PIR's forms.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "paddle/pir/include/core/builtin_attribute.h"
#include "runtime/op/op_def.h"

namespace paddle_ext::pir_op {

template <typename T>
struct Attr;

#define PADDLE_EXT_PIR_ATTRIBUTE(T, Class, getter)                          \
  template <>                                                               \
  struct Attr<T> {                                                          \
    static std::string TypeName() { return std::string("pir::") + #Class; } \
    static pir::Attribute Make(const T& value) {                            \
      return pir::Class::get(pir::IrContext::Instance(), value);            \
    }                                                                       \
    static std::optional<T> Read(pir::Attribute attribute) {                \
      if (!attribute || !attribute.isa<pir::Class>()) return std::nullopt;  \
      return attribute.dyn_cast<pir::Class>().getter();                     \
    }                                                                       \
  }

PADDLE_EXT_PIR_ATTRIBUTE(bool, BoolAttribute, data);
PADDLE_EXT_PIR_ATTRIBUTE(int, Int32Attribute, data);
PADDLE_EXT_PIR_ATTRIBUTE(int64_t, Int64Attribute, data);
PADDLE_EXT_PIR_ATTRIBUTE(float, FloatAttribute, data);
PADDLE_EXT_PIR_ATTRIBUTE(double, DoubleAttribute, data);
PADDLE_EXT_PIR_ATTRIBUTE(std::string, StrAttribute, AsString);

#undef PADDLE_EXT_PIR_ATTRIBUTE

template <typename T>
struct Attr<std::vector<T>> {
  static std::string TypeName() { return "pir::ArrayAttribute<" + Attr<T>::TypeName() + ">"; }

  static pir::Attribute Make(const std::vector<T>& values) {
    std::vector<pir::Attribute> items;
    items.reserve(values.size());
    for (const T& value : values) items.push_back(Attr<T>::Make(value));
    return pir::ArrayAttribute::get(pir::IrContext::Instance(), items);
  }

  static std::optional<std::vector<T>> Read(pir::Attribute attribute) {
    if (!attribute || !attribute.isa<pir::ArrayAttribute>()) return std::nullopt;
    std::vector<T> values;
    for (const pir::Attribute& item : attribute.dyn_cast<pir::ArrayAttribute>().AsVector()) {
      const std::optional<T> value = Attr<T>::Read(item);
      if (!value) return std::nullopt;
      values.push_back(*value);
    }
    return values;
  }
};

inline std::string TypeName(AttrType type) {
  return VisitAttrType(type, [](auto* tag) { return Attr<Tagged<decltype(tag)>>::TypeName(); });
}

}  // namespace paddle_ext::pir_op
