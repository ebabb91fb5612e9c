#include "runtime/python/paddle_autograd.h"

#include <dlfcn.h>
#include <link.h>

#include "kernels/base/errors.h"
#include "runtime/abi/check.h"

// NOLINTBEGIN(bugprone-reserved-identifier, modernize-avoid-c-arrays)
extern "C" void* const _ZTVN3egr12GradNodeBaseE[];      // the table of virtual functions
extern "C" void _ZN3egr12GradNodeBase4nameB5cxx11Ev();  // name()
// NOLINTEND(bugprone-reserved-identifier, modernize-avoid-c-arrays)

namespace paddle_ext::python {
namespace {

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

void RequireSameAutograd() {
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
