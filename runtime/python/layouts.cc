// Checks that what we were compiled against is what Paddle's libraries hold.
#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <memory>
#include <new>

#include "kernels/base/errors.h"
#include "paddle/phi/core/dense_tensor.h"
#include "runtime/python/bindings.h"
#include "runtime/python/paddle_autograd.h"

// NOLINTBEGIN(bugprone-reserved-identifier, modernize-avoid-c-arrays)
extern "C" void* const _ZTVN3egr12GradNodeBaseE[];      // the table of virtual functions
extern "C" void _ZN3egr12GradNodeBase4nameB5cxx11Ev();  // name()
// NOLINTEND(bugprone-reserved-identifier, modernize-avoid-c-arrays)

namespace paddle_ext::python {
namespace {

// Runs a constructor of Paddle's with room to spare. The members end where it stops writing.
template <typename T, typename... Arguments>
size_t BytesWritten(const Arguments&... arguments) {
  constexpr unsigned char kUntouched = 0xA5;
  alignas(T) std::array<unsigned char, 4 * sizeof(T)> memory;
  memory.fill(kUntouched);
  asm volatile("" : : "r"(memory.data()) : "memory");  // or the filling counts as a dead store
  auto* object = new (memory.data()) T(arguments...);
  asm volatile("" : : "r"(memory.data()) : "memory");
  const auto last = std::find_if(memory.rbegin(), memory.rend(),
                                 [](unsigned char byte) { return byte != kUntouched; });
  const size_t size = memory.rend() - last;
  object->~T();
  return size;
}

struct BareNode final : egr::GradNodeBase {
  BareNode() : GradNodeBase(1, 1) {}
  egr::TensorSlots operator()(egr::TensorSlots& gradients, bool /*create_graph*/,
                              bool /*is_new_grad*/) override {
    return gradients;
  }
  void ClearTensorWrappers() override {}
  std::shared_ptr<GradNodeBase> Copy() const override { return nullptr; }
};

bool HasOurVirtualFunctions() {
  constexpr size_t kEntries = 8;  // an offset, the type, two destructors and four functions
  Dl_info library;
  void* symbol = nullptr;
  return dladdr1(static_cast<const void*>(_ZTVN3egr12GradNodeBaseE), &library, &symbol,
                 RTLD_DL_SYMENT) != 0 &&
         symbol != nullptr &&
         static_cast<ElfW(Sym)*>(symbol)->st_size == kEntries * sizeof(void*) &&
         _ZTVN3egr12GradNodeBaseE[kEntries - 1] ==
             reinterpret_cast<void*>(_ZN3egr12GradNodeBase4nameB5cxx11Ev);
}

}  // namespace

void RequireSameLayouts() {
  std::array<float, 8> values{};
  const auto holder =
      std::make_shared<phi::Allocation>(values.data(), sizeof(values), phi::CPUPlace());

  constexpr size_t kSize = sizeof(phi::DenseTensor);
  if (const size_t size = BytesWritten<phi::DenseTensor>(); size != kSize) {
    Fail<std::runtime_error>("paddle_ext does not fit this build of Paddle: its tensors take ",
                             size, " bytes, but its headers say ", kSize);
  }

  // Paddle's code writes what our inline code reads, and the other way round.
  phi::DenseTensor view(holder, phi::DenseTensorMeta(phi::DataType::FLOAT32, {2, 3}));
  view.set_offset(sizeof(float));
  if (view.Holder() != holder || view.meta().dtype != phi::DataType::FLOAT32 ||
      view.meta().strides[0] != 3 || view.numel() != 6 || view.data() != &values[1]) {
    Fail<std::runtime_error>(
        "paddle_ext does not fit this build of Paddle: its tensors' members are not where its "
        "headers say");
  }

  // A margin, as a constructor need not write its last members.
  constexpr size_t kMargin = 128;
  if (!HasOurVirtualFunctions() || BytesWritten<BareNode>() + kMargin > sizeof(BareNode) ||
      BytesWritten<egr::TensorWrapper>(paddle::Tensor(), false) + kMargin >
          sizeof(egr::TensorWrapper)) {
    Fail<std::runtime_error>(
        "paddle_ext does not fit this build of Paddle: its autograd nodes have another layout");
  }
}

}  // namespace paddle_ext::python
