#include "kernels/comm/host/connections.h"

#include <algorithm>
#include <array>

#include "kernels/base/errors.h"
#include "kernels/comm/host/algorithms.h"

namespace paddle_ext::comm {
namespace {

enum Lane : uint8_t { kEveryoneLane, kLeadersLane };

template <typename T>
std::vector<T> Gather(Exchange* everyone, T own) {
  std::vector<T> all(everyone->size());
  AllGather(everyone, Collective::Of(Kind::kAllGather, {&own, sizeof(own)}), &own, all.data());
  return all;
}

template <typename T>
std::vector<T> Pick(const std::vector<T>& all, const std::vector<int>& members) {
  std::vector<T> picked(members.size());
  std::transform(members.begin(), members.end(), picked.begin(), [&](int i) { return all[i]; });
  return picked;
}

template <typename Predicate>
std::vector<int> RanksWhere(size_t ranks, const Predicate& holds) {
  std::vector<int> chosen;
  for (int rank = 0; rank < static_cast<int>(ranks); ++rank) {
    if (holds(rank)) chosen.push_back(rank);
  }
  return chosen;
}

// For each rank, the first one that it may share memory with.
std::vector<int> LeadersOf(const std::vector<Process>& processes) {
  std::vector<int> leaders(processes.size());
  for (size_t rank = 0; rank < processes.size(); ++rank) {
    while (!processes[leaders[rank]].MayShareMemoryWith(processes[rank])) ++leaders[rank];
  }
  return leaders;
}

// What became of one rank's attempt to map its island's segment.
struct Outcome {
  Segment::Ticket ticket;
  std::array<char, 232> error{};

  bool failed() const { return error[0] != '\0'; }
};

template <typename Action>
Outcome Attempt(const Action& action) {
  Outcome outcome;
  try {
    outcome.ticket = action();
  } catch (const std::runtime_error& error) {
    std::string(error.what()).copy(outcome.error.data(), outcome.error.size() - 1);
  }
  return outcome;
}

// Returns every rank's outcome.
std::vector<Outcome> MapSegment(Exchange* everyone, const std::vector<int>& island,
                                const std::vector<Process>& processes, const std::string& folder,
                                std::shared_ptr<Segment>* segment) {
  const int leader = island.front();
  const bool leads = leader == everyone->rank();
  const int64_t bytes = SharedBytes(static_cast<int>(island.size()));
  Outcome own;
  if (leads && island.size() > 1) {
    own = Attempt([&] { return (*segment = Segment::Create(folder, bytes))->ticket(); });
  }
  const Outcome offer = Gather(everyone, own)[leader];
  if (!leads && !offer.failed()) {
    own = Attempt([&] {
      return (*segment = Segment::Open(processes[leader].pid, offer.ticket, bytes))->ticket();
    });
  }
  std::vector<Outcome> outcomes = Gather(everyone, own);
  if (*segment) (*segment)->Seal();
  return outcomes;
}

// Why ranks of one host do not share memory. Empty if they all do.
std::string FindTrouble(const std::vector<Process>& processes, const std::vector<Outcome>& outcomes,
                        const std::vector<int>& names, const std::string& folder) {
  for (size_t rank = 0; rank < processes.size(); ++rank) {
    if (outcomes[rank].failed()) {
      return Concat("rank ", names[rank], " has no shared memory (", outcomes[rank].error.data(),
                    ")");
    }
    for (size_t other = 0; other < rank; ++other) {
      if (processes[other].OnSameHostAs(processes[rank]) &&
          !processes[other].MayShareMemoryWith(processes[rank])) {
        return Concat(ListRanks({names[other], names[rank]}), " have no shared memory (their ",
                      folder, ", user or process namespace differs)");
      }
    }
  }
  return "";
}

}  // namespace

void Connections::Open(Network* network, const std::vector<int>& names, Settings* settings) {
  const int rank = network->rank();
  const auto ranks_where = [&](const auto& holds) { return RanksWhere(names.size(), holds); };
  everyone = MakeNetworkExchange(network, kEveryoneLane, ranks_where([](int) { return true; }),
                                 names, *settings);

  const std::string& folder = settings->shared_folder;
  const std::vector<Process> processes = Gather(everyone.get(), Process::Self(folder));
  const std::vector<int> leader_of = LeadersOf(processes);
  const std::vector<int> neighbours =
      ranks_where([&](int other) { return leader_of[other] == leader_of[rank]; });
  std::shared_ptr<Segment> segment;
  const std::vector<Outcome> outcomes =
      MapSegment(everyone.get(), neighbours, processes, folder, &segment);

  // If one rank of an island failed, each of its ranks stands alone.
  std::vector<bool> dissolved(names.size());
  for (const int other : ranks_where([&](int i) { return outcomes[i].failed(); })) {
    dissolved[leader_of[other]] = true;
  }
  const auto leads = [&](int other) {
    return leader_of[other] == other || dissolved[leader_of[other]];
  };
  const std::vector<int> first_ranks = ranks_where(leads);
  for (const int first : first_ranks) {
    islands.push_back(dissolved[leader_of[first]]
                          ? std::vector{first}
                          : ranks_where([&](int other) { return leader_of[other] == first; }));
  }
  if (segment && !dissolved[leader_of[rank]]) {
    const auto place = std::find(neighbours.begin(), neighbours.end(), rank) - neighbours.begin();
    island = MakeSharedExchange(static_cast<int>(place), Pick(names, neighbours),
                                Pick(processes, neighbours), segment, *settings);
  }
  if (leads(rank) && 1 < first_ranks.size() && first_ranks.size() < names.size()) {
    leaders = MakeNetworkExchange(network, kLeadersLane, first_ranks, Pick(names, first_ranks),
                                  *settings);
  }

  const std::string trouble = FindTrouble(processes, outcomes, names, folder);
  topology = {network->size(), static_cast<int>(first_ranks.size()), trouble};
  if (trouble.empty()) {
    topology.obstacle =
        Concat("the ", topology.ranks, " ranks are on ", topology.islands, " hosts");
  } else if (settings->warn != nullptr && !settings->warned_of_fallback.exchange(true)) {
    settings->warn(Concat("collectives fall back to Paddle's slower TCP connections, because ",
                          trouble, ". In a container, try a larger --shm-size."));
  }
}

}  // namespace paddle_ext::comm
