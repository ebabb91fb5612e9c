#include "runtime/process_group.h"

#include <pthread.h>

#include <map>
#include <mutex>
#include <numeric>

#include "kernels/errors.h"
#include "paddle/phi/core/distributed/collective/process_group.h"
#include "runtime/gloo_network.h"

namespace paddle_ext {
namespace {

using phi::distributed::ProcessGroupMapFromGid;

// A child has its parent's sockets, but neither Gloo's thread nor the shared memory.
bool forked_from_a_rank = false;
[[maybe_unused]] const int kWatchForks = pthread_atfork(
    nullptr, nullptr, [] { forked_from_a_rank = ProcessGroupMapFromGid::getInstance()->has(0); });

std::mutex groups_mutex;

// Never destroyed: after an error, Gloo may still write to a group's buffers.
std::map<int, comm::HostGroup>& Groups() {
  static auto* const groups = new std::map<int, comm::HostGroup>;
  return *groups;
}

int SizeOfPaddleGroup(int group_id) {
  const auto* group = ProcessGroupMapFromGid::getInstance()->get(group_id);
  if (group == nullptr) {
    Fail("there is no process group with id ", group_id,
         ". Call paddle.distributed.init_parallel_env() first, before paddle.enable_static()");
  }
  if (group->GetBackendName() != "GLOO") {
    Fail("process group ", group_id, " uses ", group->GetBackendName(),
         ", but tensors on the CPU need Gloo. Set PADDLE_DISTRI_BACKEND=gloo");
  }
  return group->GetSize();
}

comm::HostGroup* Find(int group_id) {
  if (forked_from_a_rank) {
    Fail<std::runtime_error>("a forked process cannot use its parent's process groups");
  }
  const std::scoped_lock lock(groups_mutex);
  const auto found = Groups().find(group_id);
  return found != Groups().end() ? &found->second : nullptr;
}

}  // namespace

comm::HostGroup* GroupCommunicator(int group_id) {
  if (comm::HostGroup* group = Find(group_id)) return group;
  std::vector<int> everyone(SizeOfPaddleGroup(group_id));
  std::iota(everyone.begin(), everyone.end(), 0);
  DefineGroup(group_id, group_id, everyone, everyone);
  return Find(group_id);
}

void DefineGroup(int group_id, int parent_id, std::vector<int> members, std::vector<int> names) {
  if (Find(group_id) != nullptr) return;
  SizeOfPaddleGroup(parent_id);
  auto network = MakeGlooNetwork(parent_id, std::move(members), group_id);
  const std::scoped_lock lock(groups_mutex);
  Groups().try_emplace(group_id, std::move(network), std::move(names), &CollectiveSettings());
}

comm::Settings& CollectiveSettings() {
  static auto* const settings = new comm::Settings;
  return *settings;
}

}  // namespace paddle_ext
