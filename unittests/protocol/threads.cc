// Threads make random calls on one mapping of a segment, and check every element. At the end the
// last one gives up, and the others must hear why.
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "kernels/comm/host/algorithms.h"
#include "kernels/comm/host/exchange.h"
#include "kernels/cpu/loops.h"

using namespace paddle_ext;
using namespace paddle_ext::comm;

// Instrumented loops are slow to compile, so one build stands in for every vector level.
const cpu::Loops cpu::avx2::kLoops = cpu::baseline::kLoops;
const cpu::Loops cpu::avx512::kLoops = cpu::baseline::kLoops;

namespace {

void Require(bool holds, const char* what) {
  if (holds) return;
  std::printf("wrong %s\n", what);
  std::exit(1);
}

int64_t ValueOf(int rank, int64_t at, int call) { return (rank + 1) * (at + 3) + call; }

void CallAndCheck(Exchange* exchange, int algorithm, int64_t part, int index) {
  const int rank = exchange->rank();
  const int ranks = exchange->size();
  std::vector<int64_t> input(part * ranks);
  for (int64_t at = 0; at < part * ranks; ++at) input[at] = ValueOf(rank, at, index);
  std::vector<int64_t> output = input;
  const Span whole{output.data(), part * ranks, Element::kInt64};
  const Collective call = Collective::Of(Kind::kAllReduce, whole);
  const auto expect = [&](const char* what, int64_t size, const auto& value) {
    for (int64_t at = 0; at < size; ++at) Require(output[at] == value(at), what);
  };
  const auto sum = [&](int64_t at) {
    return ranks * (ranks + 1) / 2 * (at + 3) + int64_t{ranks} * index;
  };

  if (algorithm < 2) {
    (algorithm == 0 ? OneShot : TwoShot)(exchange, call, {whole.data, whole, Reduction::kSum, 1});
    expect("all_reduce", whole.size, sum);
  } else if (algorithm == 2) {
    ReduceScatter(exchange, call, input.data(), output.data());
    expect("reduce_scatter", part, [&](int64_t at) { return sum(rank * part + at); });
  } else if (algorithm == 3) {
    AllGather(exchange, Collective::Of(Kind::kAllGather, whole.Part(0, part)), input.data(),
              output.data());
    expect("all_gather", whole.size,
           [&](int64_t at) { return ValueOf(static_cast<int>(at / part), at % part, index); });
  } else if (algorithm == 4) {
    AllToAll(exchange, Collective::Of(Kind::kAllToAll, whole), input.data(), output.data());
    expect("all_to_all", whole.size, [&](int64_t at) {
      return ValueOf(static_cast<int>(at / part), rank * part + at % part, index);
    });
  } else {
    Broadcast(exchange, call, whole);
    expect("broadcast", whole.size, [&](int64_t at) { return ValueOf(0, at, index); });
  }
}

void RunRank(Exchange* exchange, int calls) {
  std::mt19937 common(0);  // NOLINT(bugprone-random-generator-seed): all ranks must draw alike
  std::mt19937 own(1 + exchange->rank());
  for (int call = 0; call < calls; ++call) {
    const int64_t most = call % 50 == 0 ? exchange->capacity() / 3 : 100;
    const auto part = static_cast<int64_t>(common() % most);
    if (own() % 20 == 0) std::this_thread::sleep_for(std::chrono::microseconds(own() % 1500));
    CallAndCheck(exchange, static_cast<int>(common() % 6), part, call);
  }
  if (exchange->rank() + 1 == exchange->size()) {
    exchange->Abort("enough");
    return;
  }
  try {
    exchange->Share({}, 0);
    Require(false, "success");
  } catch (const PeerFailure& failure) {
    Require(std::string(failure.what()) == "enough", "message");
  }
}

}  // namespace

// NOLINTNEXTLINE(misc-const-correctness): the language fixes the signature
int main(int /*count*/, char** arguments) {
  const int ranks = std::stoi(arguments[1]);
  const int calls = std::stoi(arguments[2]);
  Settings settings;
  settings.timeout_seconds = 60;
  const auto segment = Segment::Create(settings.shared_folder, SharedBytes(ranks));
  const std::vector<Process> processes(ranks, Process::Self(settings.shared_folder));
  std::vector<int> names(ranks);
  std::iota(names.begin(), names.end(), 0);

  std::vector<std::thread> threads(ranks);
  for (const int rank : names) {
    threads[rank] = std::thread([&, rank] {
      RunRank(MakeSharedExchange(rank, names, processes, segment, settings).get(), calls);
    });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("checked %d calls\n", calls);
}
