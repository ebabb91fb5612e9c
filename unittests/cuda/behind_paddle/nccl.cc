// NCCL's functions, over our collectives on the host. A communicator is non-blocking: a call starts
// at the first poll, on a thread of its own, and waits for its peers until it is aborted. Any use
// that NCCL's contract forbids ends the process.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <future>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "kernels/gpu/comm/nccl_api.h"
#include "runtime/distributed/gloo_network.h"
#include "runtime/distributed/process_group.h"
#include "runtime/gpu/paddle_gpu.h"

struct ncclComm {  // NOLINT(misc-use-internal-linkage)
  paddle_ext::comm::Settings settings;
  std::unique_ptr<paddle_ext::Communicator> group;
  int size = 0;
  std::mutex inside;
  std::atomic<bool> aborted = false;
  ncclResult_t state = ncclSuccess;
  std::function<void()> unqueued;
  std::future<void> running;
};

namespace {

using paddle_ext::Element;
using paddle_ext::comm::Collective;
using paddle_ext::comm::Kind;

constexpr auto kFailure = static_cast<ncclResult_t>(1);
// NOLINTBEGIN(bugprone-throwing-static-initialization)
std::string last_error;
std::map<std::string, int> groups_by_id;
// NOLINTEND(bugprone-throwing-static-initialization)

// Between ncclGroupStart and ncclGroupEnd, by peer.
struct Pending {
  ncclComm* comm = nullptr;
  size_t bytes = 0;
  std::map<int, const void*> sends;
  std::map<int, void*> receives;
};
thread_local Pending pending;
// As in NCCL 2.25, a call stays in its thread until the next call on its communicator.
thread_local const ncclComm* last_used = nullptr;
thread_local const ncclComm* served = nullptr;  // by the thread of a call

void Expect(bool holds, const char* breach) {
  if (holds) return;
  std::fprintf(stderr, "NCCL was misused: %s\n", breach);
  std::terminate();
}

std::unique_lock<std::mutex> Enter(ncclComm* comm) {
  std::unique_lock lock(comm->inside, std::try_to_lock);
  Expect(lock.owns_lock(), "two threads are inside a communicator");
  Expect(!comm->aborted, "a communicator was used after its abort");
  return lock;
}

ncclResult_t Begin(ncclComm* comm, std::function<void()> work) {
  const auto lock = Enter(comm);
  Expect(comm->state == ncclSuccess, "a call came before the last had succeeded");
  Expect(last_used == nullptr || last_used == comm || last_used->aborted,
         "a call on another communicator was not cleared");
  last_used = comm;
  comm->unqueued = std::move(work);
  return comm->state = ncclInProgress;
}

void Run(const ncclComm* comm, Kind kind, const void* from, void* to, size_t count,
         ncclDataType_t type, int owner = 0) {
  static const std::map<int, Element> elements{{0, Element::kByte},
                                               {2, Element::kInt32},
                                               {4, Element::kInt64},
                                               {7, Element::kFloat32},
                                               {8, Element::kFloat64}};
  auto call = Collective::Of(kind, {nullptr, static_cast<int64_t>(count), elements.at(type)});
  call.owner = owner;
  comm->group->Run(call, from, to);
}

ncclResult_t Begin(ncclComm* comm, Kind kind, const void* from, void* to, size_t count,
                   ncclDataType_t type) {
  return Begin(comm, [=] { Run(comm, kind, from, to, count, type); });
}

}  // namespace

void* phi::dynload::GetNCCLDsoHandle() { return dlopen("libpaddle_ext_runtime.so", RTLD_NOW); }

extern "C" {

// Tells it which of our groups a communicator is for.
void name_nccl_id(const char* id, int group_id) { groups_by_id[id] = group_id; }

const char* ncclGetErrorString(ncclResult_t /*result*/) { return last_error.c_str(); }

ncclResult_t ncclGetVersion(int* version) {
  *version = 22501;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  std::snprintf(id->internal.data(), id->internal.size(), "%d/%d", getpid(), ++made);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm** comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {  // NOLINT(misc-const-correctness)
  Expect(config->magic == 0xCAFEBEEF && config->blocking == 0,
         "only a non-blocking communicator may be aborted");
  ncclComm* made = *comm = new ncclComm;  // never freed, so that a late use is seen
  made->settings.timeout_seconds = std::numeric_limits<double>::infinity();
  made->settings.interrupted = [](auto /*since*/) { return served->aborted.load(); };
  const int group_id = groups_by_id.at(id.internal.data());
  const std::vector<int> ranks = paddle_ext::GroupNames(group_id);
  const int tag = ~group_id;  // which no group of ours has
  made->group = paddle_ext::comm::MakeHostGroup(
      paddle_ext::MakeGlooNetwork(paddle_ext::kAllRanks, ranks, tag), ranks, &made->settings);
  made->size = size;
  return Begin(made, [=] {
    std::vector<ncclUniqueId> ids(size);
    Run(made, Kind::kAllGather, &id, ids.data(), sizeof(id), ncclInt8);
    Expect(rank == made->group->rank(), "a rank is wrong");
    Expect(ids[0].internal == id.internal, "the ranks' ids differ");
  });
}

ncclResult_t ncclCommAbort(ncclComm* comm) {
  const auto lock = Enter(comm);
  comm->aborted = true;
  if (comm->running.valid()) comm->running.wait();
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm* comm, int* count) {
  const auto lock = Enter(comm);
  Expect(comm->state == ncclSuccess, "a call came before the last had succeeded");
  if (last_used == comm) last_used = nullptr;
  *count = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm* comm, ncclResult_t* error) {
  const auto lock = Enter(comm);
  if (comm->unqueued) {
    comm->running =
        std::async(std::launch::async, [comm, work = std::exchange(comm->unqueued, {})] {
          served = comm;
          work();
        });
  } else if (comm->running.valid() &&
             comm->running.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
    try {
      comm->running.get();
      comm->state = ncclSuccess;
    } catch (const std::exception& failure) {
      last_error = failure.what();
      comm->state = kFailure;
    }
  }
  *error = comm->state;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t /*op*/, ncclComm* comm, CUstream_st* /*stream*/) {
  return Begin(comm, Kind::kAllReduce, from, to, count, type);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t /*op*/, int root, ncclComm* comm, CUstream_st* /*stream*/) {
  if (from != to) return kFailure;
  return Begin(comm, [=] { Run(comm, Kind::kReduce, from, to, count, type, root); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t /*op*/, ncclComm* comm, CUstream_st* /*stream*/) {
  return Begin(comm, Kind::kReduceScatter, from, to, count * comm->size, type);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm* comm, CUstream_st* /*stream*/) {
  return Begin(comm, Kind::kAllGather, from, to, count, type);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm* comm, CUstream_st* /*stream*/) {
  return root == 0 && from == to ? Begin(comm, Kind::kBroadcast, from, to, count, type) : kFailure;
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
  return Begin(pending.comm, [group = pending] {
    const size_t bytes = group.bytes;
    std::vector<char> sent(bytes * group.comm->size);
    std::vector<char> received(sent.size());
    for (const auto& [peer, from] : group.sends) std::memcpy(&sent[peer * bytes], from, bytes);
    Run(group.comm, Kind::kAllToAll, sent.data(), received.data(), sent.size(), ncclInt8);
    for (const auto& [peer, to] : group.receives) std::memcpy(to, &received[peer * bytes], bytes);
  });
}

}  // extern "C"
