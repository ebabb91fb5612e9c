// Functions that Paddle's libraries export but its shipped headers do not declare. The linker
// checks their parameters; their return types are as in Paddle's source.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

struct _object;  // NOLINT(bugprone-reserved-identifier): Python's PyObject

namespace phi {
class DenseTensor;
}

namespace pir {
class Value;
}

namespace paddle {

class OpMetaInfo;
class Tensor;

namespace experimental {
phi::DenseTensor Trans2Contiguous(const phi::DenseTensor& tensor);
}

namespace framework {
void RegisterOperatorWithMetaInfo(const std::vector<OpMetaInfo>& infos, void* library);
}

namespace imperative {
enum class AmpLevel { kOff };  // NOLINT(performance-enum-size): as in Paddle, which has more
class AmpAttrs {
 public:
  AmpLevel GetAmpLevel() const;
};
const std::shared_ptr<AmpAttrs>& GetCurrentAmpAttrs();
}  // namespace imperative

namespace memory {
void HostMemoryStatUpdate(const std::string& statistic, int device, int64_t increment);
}

// These cross into Python without pybind11's type registry, so they need no matching ABI tag.
namespace pybind {
bool PyCheckTensor(_object* object);
Tensor& UnSafeGetTensorFromPyObject(_object* object);
_object* ToPyObject(const Tensor& tensor, bool none_if_unallocated);
pir::Value CastPyArg2Value(_object* object, const std::string& op, size_t position, bool optional);
_object* ToPyObject(const pir::Value& value);
void ThrowExceptionToPython(std::exception_ptr error);
}  // namespace pybind

}  // namespace paddle

namespace paddle_flags {
extern bool FLAGS_check_nan_inf;
extern bool FLAGS_new_executor_sequential_run;
}  // namespace paddle_flags
