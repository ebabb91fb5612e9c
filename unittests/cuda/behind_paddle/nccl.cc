// NCCL's functions and Paddle's hold on them, over our collectives on the host.
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "paddle/phi/core/distributed/comm_context_manager.h"
#include "runtime/gpu/nccl_api.h"
#include "runtime/process_group.h"

struct ncclComm : phi::distributed::NCCLCommContext {  // NOLINT(misc-use-internal-linkage)
  using NCCLCommContext::NCCLCommContext;
  int group_id = 0;
};

namespace {

using paddle_ext::Element;
using paddle_ext::comm::Collective;
using paddle_ext::comm::Kind;

constexpr auto kFailure = static_cast<ncclResult_t>(1);
std::string last_error;  // NOLINT(bugprone-throwing-static-initialization)

// Between ncclGroupStart and ncclGroupEnd, by peer.
struct Pending {
  ncclComm* comm = nullptr;
  size_t bytes = 0;
  std::map<int, const void*> sends;
  std::map<int, void*> receives;
};
thread_local Pending pending;

// NOLINTNEXTLINE(misc-const-correctness): the callers have NCCL's signatures
ncclResult_t Run(ncclComm* comm, Kind kind, const void* from, void* to, size_t count,
                 ncclDataType_t type) {
  static const std::map<int, Element> elements{{0, Element::kByte},
                                               {2, Element::kInt32},
                                               {4, Element::kInt64},
                                               {7, Element::kFloat32},
                                               {8, Element::kFloat64}};
  try {
    const auto call =
        Collective::Of(kind, {nullptr, static_cast<int64_t>(count), elements.at(type)});
    paddle_ext::GroupCommunicator(comm->group_id)->Run(call, from, to);
    return ncclSuccess;
  } catch (const std::exception& error) {
    last_error = error.what();
    return kFailure;
  }
}

}  // namespace

ncclComm* phi::distributed::NCCLCommContext::GetNcclComm() { return static_cast<ncclComm*>(this); }

void* phi::dynload::GetNCCLDsoHandle() { return dlopen("libpaddle_ext_runtime.so", RTLD_NOW); }

extern "C" {

void create_nccl_comm_context(const char* key, int rank, int size) {
  auto& manager = phi::distributed::CommContextManager::GetInstance();
  if (manager.Has(key)) return;
  auto comm = std::make_unique<ncclComm>(rank, size);
  comm->group_id = std::stoi(key);
  manager.Emplace(key, std::move(comm));
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return last_error.c_str(); }

ncclResult_t ncclCommAbort(ncclComm* /*comm*/) { return ncclSuccess; }

// Calls finish before they return, so no error comes later.
ncclResult_t ncclCommGetAsyncError(ncclComm* /*comm*/, ncclResult_t* error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t /*op*/, ncclComm* comm, CUstream_st* /*stream*/) {
  return Run(comm, Kind::kAllReduce, from, to, count, type);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t /*op*/, ncclComm* comm, CUstream_st* /*stream*/) {
  return Run(comm, Kind::kReduceScatter, from, to, count * comm->GetSize(), type);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm* comm, CUstream_st* /*stream*/) {
  return Run(comm, Kind::kAllGather, from, to, count, type);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm* comm, CUstream_st* /*stream*/) {
  return root == 0 && from == to ? Run(comm, Kind::kBroadcast, from, to, count, type) : kFailure;
}

ncclResult_t ncclGroupStart() {
  pending = {};
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm* comm,
                      CUstream_st* /*stream*/) {
  pending.comm = comm;
  pending.bytes = count;
  pending.sends[peer] = from;
  return type == ncclInt8 ? ncclSuccess : kFailure;
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm* /*comm*/,
                      CUstream_st* /*stream*/) {
  pending.receives[peer] = to;
  return type == ncclInt8 && count == pending.bytes ? ncclSuccess : kFailure;
}

ncclResult_t ncclGroupEnd() {
  const size_t bytes = pending.bytes;
  std::vector<char> sent(bytes * pending.comm->GetSize());
  std::vector<char> received(sent.size());
  for (const auto& [peer, from] : pending.sends) std::memcpy(&sent[peer * bytes], from, bytes);
  const ncclResult_t result =
      Run(pending.comm, Kind::kAllToAll, sent.data(), received.data(), sent.size(), ncclInt8);
  for (const auto& [peer, to] : pending.receives) std::memcpy(to, &received[peer * bytes], bytes);
  return result;
}

}  // extern "C"
