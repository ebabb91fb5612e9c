#include "runtime/distributed/process_group.h"

#include <pthread.h>

#include <map>
#include <memory>
#include <mutex>
#include <numeric>

#include "kernels/base/errors.h"
#include "runtime/distributed/gloo_network.h"

namespace paddle_ext {
namespace {

struct Group {
  int parent_id;
  std::vector<int> members;
  std::vector<int> names;
  std::unique_ptr<Communicator> on_host;
  std::unique_ptr<comm::Settings> own_settings = nullptr;
};

// A child has its parent's sockets, but neither Gloo's thread nor the shared memory.
bool forked_from_a_rank = false;
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): a C function
[[maybe_unused]] const int kWatchForks =
    pthread_atfork(nullptr, nullptr, [] { forked_from_a_rank = HasProcessGroups(); });

std::unique_lock<std::mutex> Lock() {
  static std::mutex mutex;
  if (forked_from_a_rank) {
    Fail<std::runtime_error>("a forked process cannot use its parent's process groups");
  }
  return std::unique_lock(mutex);
}

// Never destroyed: after an error, Gloo may still write to a group's buffers.
std::map<int, Group>& Groups() {
  static auto* const groups = new std::map<int, Group>;
  return *groups;
}

}  // namespace

void DefineGroup(int group_id, int parent_id, std::vector<int> members, std::vector<int> names) {
  const auto lock = Lock();
  FollowCallersIntoExecutors();
  Groups().try_emplace(group_id, Group{parent_id, std::move(members), std::move(names), nullptr});
}

void DefineBackgroundGroup(int group_id, int model_id) {
  const auto lock = Lock();
  const Group& model = Groups().at(model_id);
  auto settings = std::make_unique<comm::Settings>();
  settings->shared_folder = CollectiveSettings().shared_folder;
  settings->forced_route = CollectiveSettings().forced_route.load();
  Groups().try_emplace(
      group_id, Group{model.parent_id, model.members, model.names, nullptr, std::move(settings)});
}

void SetBackgroundTimeout(int group_id, std::optional<double> seconds) {
  const auto lock = Lock();
  Groups().at(group_id).own_settings->timeout_seconds =
      seconds.value_or(CollectiveSettings().timeout_seconds);
}

std::vector<int> GroupNames(int group_id) {
  const auto lock = Lock();
  return Groups().at(group_id).names;
}

Communicator* GroupCommunicator(int group_id) {
  const auto lock = Lock();
  if (Groups().count(group_id) == 0) {  // as for a program that was loaded
    std::vector<int> everyone(SizeOfGlooGroup(group_id));
    std::iota(everyone.begin(), everyone.end(), 0);
    FollowCallersIntoExecutors();
    Groups()[group_id] = {group_id, everyone, everyone, nullptr};
  }
  Group& group = Groups()[group_id];
  if (!group.on_host) {
    comm::Settings* settings =
        group.own_settings ? group.own_settings.get() : &CollectiveSettings();
    group.on_host = comm::MakeHostGroup(MakeGlooNetwork(group.parent_id, group.members, group_id),
                                        group.names, settings);
    if (group_id == kAllRanks) group.on_host->ReserveForMainThread();
  }
  return group.on_host.get();
}

comm::Settings& CollectiveSettings() {
  static auto* const settings = new comm::Settings;
  return *settings;
}

}  // namespace paddle_ext
