// What the runtime knows about an op. The generator writes one OpDef for each entry of a spec.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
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

class Sizes;

enum SlotFlag : uint16_t {
  kPlain = 0,
  kList = 1,
  kOptional = 2,
  kNoNeedBuffer = 4,
  kSkipTransform = 8,  // the kernel accepts strided and unallocated tensors
  kIntermediate = 16,  // not returned to Python
  kInPlace = 32,
  kOnHost = 64,     // in host memory even when the kernel runs on a GPU
  kIfWanted = 128,  // a gradient for which the kernel gets null if nobody needs it
  kView = 256,      // holds its source's data before the kernel runs
};

struct SlotDef {
  const char* name;
  const char* legacy_name;
  unsigned flags;
  int source = -1;  // of an output: the input that it updates, views, or is as long as
  int64_t (*size)(const Sizes&) = nullptr;  // of a list output without a source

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

// Calls `visit` with a null pointer to the attribute's C++ type, which Tagged recovers.
template <typename Visitor>
auto VisitAttrType(AttrType type, const Visitor& visit) {
  // NOLINTBEGIN(bugprone-branch-clone): the branches differ by type
  switch (type) {
    case AttrType::kBool:
      return visit(static_cast<bool*>(nullptr));
    case AttrType::kInt:
      return visit(static_cast<int*>(nullptr));
    case AttrType::kLong:
      return visit(static_cast<int64_t*>(nullptr));
    case AttrType::kFloat:
      return visit(static_cast<float*>(nullptr));
    case AttrType::kDouble:
      return visit(static_cast<double*>(nullptr));
    case AttrType::kString:
      return visit(static_cast<std::string*>(nullptr));
    case AttrType::kInts:
      return visit(static_cast<std::vector<int>*>(nullptr));
    case AttrType::kLongs:
      return visit(static_cast<std::vector<int64_t>*>(nullptr));
    case AttrType::kFloats:
      return visit(static_cast<std::vector<float>*>(nullptr));
    case AttrType::kStrings:
      break;
  }
  // NOLINTEND(bugprone-branch-clone)
  return visit(static_cast<std::vector<std::string>*>(nullptr));
}

template <typename Tag>
using Tagged = std::remove_pointer_t<Tag>;

template <typename T>
inline constexpr bool kIsVector = false;
template <typename T>
inline constexpr bool kIsVector<std::vector<T>> = true;

// What a kernel takes, where that is not the stored type. See attributes.h.
enum class AttrForm : uint8_t {
  kPlain,
  kScalar,
  kScalars,
  kIntArray,
  kDataType,
  kDataLayout,
  kPlace,
  kBools,
  kDoubles,
};

struct AttrDef {
  const char* name;
  AttrType type;
  AttrForm form = AttrForm::kPlain;
};

// Where the dtype that picks the kernel may come from.
struct DtypeSource {
  enum Kind : uint8_t { kInput, kComplexOf, kAttribute, kConstant };
  Kind kind;
  int index;
  phi::DataType constant = phi::DataType::UNDEFINED;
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

  bool Updates(size_t input) const {
    for (const SlotDef& output : outputs) {  // NOLINT(readability-use-anyofallof): a light header
      if (output.Is(kInPlace) && output.source == static_cast<int>(input)) return true;
    }
    return false;
  }

  const char* name;  // in messages
  std::string type;  // of the old-IR op and of the kernel
  std::vector<SlotDef> inputs;
  std::vector<AttrDef> attributes;
  std::vector<SlotDef> outputs;
  void (*infer_meta)(phi::InferMetaContext*) = nullptr;
  int dtype_input = 0;  // picks the kernel's device and its dtype; -1 if none is required
  std::vector<DtypeSource> dtype_sources;  // if any, the first that has a dtype picks it instead
  int place_attribute = -1;                // if it names a device, that one in dygraph
  std::vector<KernelDef> kernels;
  std::vector<KernelDef> gpu_kernels;  // for the same dtypes, or none
  bool collective = false;             // must run in program order with other collectives
  bool random = false;                 // likewise, so that a seed gives the same draws
  BackwardDef backward;
  const OpDef* out_of_place = nullptr;  // the op whose in-place form this is
};

// `updates` gives each output the input that it overwrites, or -1.
OpDef InPlaceForm(const OpDef& op, const char* name, const std::vector<int>& updates);

// Whether PIR's executor can choose the op's kernel and call it and InferMeta by itself. For any
// other op it calls a kernel that does all of this, as the old IR does.
bool IsDirect(const OpDef& op);

}  // namespace paddle_ext
