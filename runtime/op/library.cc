#include "runtime/op/library.h"

#include <dlfcn.h>

#include <map>

#include "kernels/base/errors.h"
#include "paddle/phi/core/kernel_factory.h"
#include "runtime/old_ir/registry.h"
#include "runtime/op/kernel_registry.h"

namespace paddle_ext {
namespace {

template <typename Function>
Function* Entry(void* library, const char* name) {
  void* entry = dlsym(library, name);
  if (entry == nullptr) Fail<std::runtime_error>("not a library of generated ops: ", dlerror());
  return reinterpret_cast<Function*>(entry);
}

}  // namespace

const std::vector<const OpDef*>& LoadLibrary(const std::string& path) {
  static std::map<void*, std::vector<const OpDef*>> loaded;
  // Never closed: Paddle keeps pointers into it.
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) Fail<std::runtime_error>(dlerror());
  if (const auto found = loaded.find(library); found != loaded.end()) return found->second;

  std::vector<const OpDef*> ops;
  Entry<void(std::vector<const OpDef*>*)>(library, "paddle_ext_list_ops")(&ops);
  for (const OpDef* op : ops) {
    if (phi::KernelFactory::Instance().kernels().count(op->type) != 0) {
      Fail<std::runtime_error>(path, " defines the op ", op->type, ", which already exists");
    }
  }
  for (const OpDef* op : ops) {
    RegisterKernels(*op);
    RegisterOldIrOp(*op);
  }
#ifndef PADDLE_EXT_PADDLE2
  Entry<void()>(library, "paddle_ext_register_pir_ops")();
#endif
  return loaded[library] = ops;
}

}  // namespace paddle_ext
