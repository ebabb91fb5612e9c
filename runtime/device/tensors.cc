#include "runtime/device/tensors.h"

#include <memory>
#include <utility>

#include "kernels/base/errors.h"
#include "runtime/abi/paddle_symbols.h"

namespace paddle::memory::allocation {

// Paddle takes any holder on a GPU for one of these: `_share_cuda` reads `base_ptr_` after a
// dynamic_cast that it does not check. Older wheels cannot compile the header, so this repeats the
// name, by which casts go, and the first member. Paddle's allocators alone use the others.
// Hidden, so that neither class gets the other's destructor.
// NOLINTNEXTLINE(misc-use-internal-linkage): that would change the name
class [[gnu::visibility("hidden")]] Allocation : public phi::Allocation {
 public:
  Allocation(void* ptr, void* base_ptr, size_t size, const phi::Place& place)
      : phi::Allocation(ptr, size, place), base_ptr_(base_ptr) {}

  void* base_ptr_;  // of the block that the system gave
};

}  // namespace paddle::memory::allocation

namespace paddle_ext {
namespace {

using Based = paddle::memory::allocation::Allocation;

void* BaseOf(const phi::Allocation& allocation) {
  const auto* based = dynamic_cast<const Based*>(&allocation);
  return based != nullptr ? based->base_ptr_ : allocation.ptr();
}

// Part of another allocation, which it keeps alive. A view made by DenseTensor::Slice would hold
// the whole buffer and an offset instead: as_strided ignores that offset, numpy() copies the whole
// buffer, and a kernel that grows its output writes over the neighbours.
class SubAllocation final : public Based {
 public:
  SubAllocation(std::shared_ptr<phi::Allocation> whole, size_t offset, size_t size)
      : Based(static_cast<char*>(whole->ptr()) + offset, BaseOf(*whole), size, whole->place()),
        whole_(std::move(whole)) {}

 private:
  std::shared_ptr<phi::Allocation> whole_;
};

}  // namespace

void PointInto(const phi::DenseTensor& flat, int64_t begin, const phi::DDim& dims,
               phi::DenseTensor* view) {
  const size_t element = phi::SizeOf(flat.dtype());
  const auto part = std::make_shared<SubAllocation>(flat.Holder(), flat.offset() + begin * element,
                                                    common::product(dims) * element);
  view->ShareDataWith(phi::DenseTensor(part, phi::DenseTensorMeta(flat.dtype(), dims)));
}

phi::DenseTensor Contiguous(const phi::DenseTensor& tensor) {
  return tensor.meta().is_contiguous() ? tensor : paddle::experimental::Trans2Contiguous(tensor);
}

Element ElementOf(phi::DataType dtype) {
  switch (dtype) {
    case phi::DataType::FLOAT16:
      return Element::kFloat16;
    case phi::DataType::BFLOAT16:
      return Element::kBFloat16;
    case phi::DataType::FLOAT32:
      return Element::kFloat32;
    case phi::DataType::FLOAT64:
      return Element::kFloat64;
    case phi::DataType::INT32:
      return Element::kInt32;
    case phi::DataType::INT64:
      return Element::kInt64;
    default:
      Fail<TypeError>("the kernels have no arithmetic for ", dtype);
  }
}

Span SpanOf(const phi::DenseTensor* tensor) {
  if (tensor == nullptr) return {};
  return {Mutable(tensor)->data(), tensor->numel(), ElementOf(tensor->dtype())};
}

}  // namespace paddle_ext
