// What the runtime knows about an op. The generator writes one OpDef for each entry of a spec.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "paddle/phi/common/data_type.h"

// Marks a function that the runtime looks up by name in an op library.
#define PADDLE_EXT_ENTRY extern "C" __attribute__((visibility("default")))

namespace phi {
class DeviceContext;
class InferMetaContext;
class KernelArgsDef;
class KernelContext;
class KernelKey;
}  // namespace phi

namespace paddle_ext {

// One entry for each input or output: a single item, a list's items, or none when it is absent.
template <typename T>
using Slots = std::vector<std::vector<T>>;

enum SlotFlag : uint8_t {
  kPlain = 0,
  kList = 1,
  kOptional = 2,
  kNoNeedBuffer = 4,
  kSkipTransform = 8,  // the kernel accepts strided and unallocated tensors
  kIntermediate = 16,  // not returned to Python
  kInPlace = 32,
};

struct SlotDef {
  const char* name;
  const char* legacy_name;
  unsigned flags;
  int source = -1;  // of an output: the input that it updates, or that gives a list its length

  bool Is(SlotFlag flag) const { return (flags & flag) != 0; }
  // "x", or "x[2]" for an item of a list.
  std::string Label(size_t index) const {
    return Is(kList) ? std::string(name) + "[" + std::to_string(index) + "]" : name;
  }
};

enum class AttrType : uint8_t {
  kBool,
  kInt,
  kLong,
  kFloat,
  kDouble,
  kString,
  kInts,
  kLongs,
  kFloats,
  kStrings,
};

// Calls `visit` with a default value of the attribute's C++ type.
template <typename Visitor>
auto VisitAttrType(AttrType type, const Visitor& visit) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ by type
  switch (type) {
    case AttrType::kBool:
      return visit(bool{});
    case AttrType::kInt:
      return visit(int{});
    case AttrType::kLong:
      return visit(int64_t{});
    case AttrType::kFloat:
      return visit(float{});
    case AttrType::kDouble:
      return visit(double{});
    case AttrType::kString:
      return visit(std::string{});
    case AttrType::kInts:
      return visit(std::vector<int>{});
    case AttrType::kLongs:
      return visit(std::vector<int64_t>{});
    case AttrType::kFloats:
      return visit(std::vector<float>{});
    case AttrType::kStrings:
      break;
  }
  // NOLINTEND(bugprone-branch-clone)
  return visit(std::vector<std::string>{});
}

template <typename T>
inline constexpr bool kIsVector = false;
template <typename T>
inline constexpr bool kIsVector<std::vector<T>> = true;

struct AttrDef {
  const char* name;
  AttrType type;
};

struct KernelDef {
  phi::DataType dtype;
  void (*run)(phi::KernelContext*);
  void (*describe_arguments)(const phi::KernelKey&, phi::KernelArgsDef*);
};

// The slot of a forward op that feeds an input of its backward op.
struct Source {
  enum Kind : uint8_t { kInput, kOutput, kOutputGrad };
  Kind kind;
  int index;
};

struct OpDef;

struct BackwardDef {
  const OpDef* op = nullptr;
  std::vector<Source> sources;   // for each of its inputs
  std::vector<int> gradient_of;  // for each of its outputs, the forward op's input
};

struct OpDef {
  OpDef(const std::string& prefix, const char* short_name)
      : name(short_name), type(prefix + "_" + short_name) {}

  const char* name;  // in messages
  std::string type;  // of the old-IR op and of the kernel
  std::vector<SlotDef> inputs;
  std::vector<AttrDef> attributes;
  std::vector<SlotDef> outputs;
  void (*infer_meta)(phi::InferMetaContext*) = nullptr;
  int dtype_input = 0;  // its dtype picks the kernel
  std::vector<KernelDef> kernels;
  bool collective = false;  // must run in program order with other collectives
  BackwardDef backward;
};

}  // namespace paddle_ext
