#include "runtime/gpu/nccl.h"

#include <map>
#include <mutex>
#include <utility>

#include "kernels/base/errors.h"
#include "kernels/gpu/comm/nccl.h"
#include "runtime/gpu/paddle_gpu.h"

namespace paddle_ext {
namespace {

void* NcclLibrary() {
  static void* const library = phi::dynload::GetNCCLDsoHandle();
  if (library == nullptr) Fail<std::runtime_error>("Paddle could not load NCCL");
  return library;
}

std::mutex vendors_mutex;
std::map<int, std::unique_ptr<gpu::Vendor>> unused_vendors;  // by group

}  // namespace

std::string MakeNcclId() { return gpu::MakeNcclId(NcclLibrary()); }

void DefineNccl(int group_id, const std::string& id, int rank, int size) {
  const std::scoped_lock lock(vendors_mutex);
  unused_vendors[group_id] = gpu::MakeNccl(NcclLibrary(), id, rank, size);
}

std::unique_ptr<gpu::Vendor> TakeNccl(int group_id) {
  const std::scoped_lock lock(vendors_mutex);
  const auto found = unused_vendors.extract(group_id);
  if (found.empty()) {
    Fail("process group ", group_id, " has no NCCL communicator, which tensors on a GPU need. ",
         "Leave PADDLE_DISTRI_BACKEND unset. Before you run a loaded program, call ",
         "paddle_ext.collectives.synchronize(group) on every rank");
  }
  return std::move(found.mapped());
}

}  // namespace paddle_ext
