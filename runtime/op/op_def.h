// What the runtime knows about an op. The generator writes one OpDef for each entry of a spec.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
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

// The C++ type of each.
using AttrTypes = std::tuple<bool, int, int64_t, float, double, std::string, std::vector<int>,
                             std::vector<int64_t>, std::vector<float>, std::vector<std::string>>;

// Calls `visit` with a null pointer to the attribute's C++ type, which Tagged recovers.
template <size_t kFrom = 0, typename Visitor>
auto VisitAttrType(AttrType type, const Visitor& visit) {
  if constexpr (kFrom + 1 < std::tuple_size_v<AttrTypes>) {
    if (static_cast<size_t>(type) != kFrom) return VisitAttrType<kFrom + 1>(type, visit);
  }
  return visit(static_cast<std::tuple_element_t<kFrom, AttrTypes>*>(nullptr));
}

template <typename Tag>
using Tagged = std::remove_pointer_t<Tag>;

template <typename T>
inline constexpr bool kIsVector = false;
template <typename T>
inline constexpr bool kIsVector<std::vector<T>> = true;

// What a kernel takes, where that is not the stored type. See attributes.cc.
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

}  // namespace paddle_ext
