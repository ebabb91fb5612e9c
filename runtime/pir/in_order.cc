#include "runtime/pir/in_order.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "paddle/fluid/framework/new_executor/instruction/instruction_base.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/pir/include/core/block.h"
#include "paddle/pir/include/core/region.h"
#include "runtime/abi/redirect.h"

namespace paddle_ext {
namespace {

using paddle::framework::InstructionBase;

// Paddle ships no headers for these two classes, and we only pass them on.
struct DependencyBuilder;
struct GarbageCollector {
  virtual ~GarbageCollector() = default;
};

using Followers = std::map<size_t, std::set<size_t>>;
using Precedes = std::vector<std::vector<bool>>;
using Dependencies = std::tuple<std::shared_ptr<Followers>, std::shared_ptr<Precedes>>;
using Instructions = std::vector<std::unique_ptr<InstructionBase>>;

template <typename Function>
Function* Exported(const char* mangled_name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, mangled_name));
}

// By name, so that a Paddle without one of them still loads us.
struct ExecutorFunctions {
  PaddleFunction build{
      "_ZN6paddle9framework11interpreter20PirDependencyBuilder5BuildE"
      "St6vectorIPNS0_15InstructionBaseESaIS5_EE"};
  PaddleFunction create_collector{
      "_ZN6paddle9framework37CreateInterpreterCoreGarbageCollectorERKN3phi5PlaceE"
      "RKSt6vectorISt10unique_ptrINS0_15InstructionBaseESt14default_deleteIS7_EESaISA_EE"};
  Dependencies (*dependencies)(const DependencyBuilder*) =
      Exported<Dependencies(const DependencyBuilder*)>(
          "_ZNK6paddle9framework11interpreter17DependencyBuilder13GetDependencyEv");
  void (*add_sequence)(DependencyBuilder*) = Exported<void(DependencyBuilder*)>(
      "_ZN6paddle9framework11interpreter17DependencyBuilder29AddDependencyForSequentialRunEv");
};

const ExecutorFunctions& Executor() {
  static const ExecutorFunctions functions;
  return functions;
}

// The executor rebuilds `if` and `while` without their attributes, so the mark is inside those.
bool HoldsMark(pir::Operation* op) {  // NOLINT(misc-no-recursion): as deep as blocks nest
  if (op == nullptr) return false;
  if (op->HasAttribute(kInOrderAttribute)) return true;
  for (pir::Region& region : *op) {
    for (pir::Block& block : region) {
      for (pir::Operation& inner : block) {
        if (inner.HasAttribute(kOutsideInOrderAttribute) || HoldsMark(&inner)) return true;
      }
    }
  }
  return false;
}

template <typename Pointer>
bool IsMarked(const std::vector<Pointer>& instructions) {
  return std::any_of(instructions.begin(), instructions.end(),
                     [](const Pointer& each) { return HoldsMark(each->Operation()); });
}

bool IsOnCpu(const InstructionBase* instruction) {
  return instruction->DeviceContext().GetPlace().GetType() == phi::AllocationType::CPU;
}

void Chain(size_t count, Followers* followers, Precedes* precedes) {
  precedes->assign(count, std::vector<bool>(count, false));
  for (size_t i = 0; i + 1 < count; ++i) {
    (*followers)[i] = {i + 1};
    std::vector<bool>& row = (*precedes)[i];
    std::fill(row.begin() + static_cast<ptrdiff_t>(i + 1), row.end(), true);
  }
}

const Followers& Build(DependencyBuilder* builder, std::vector<InstructionBase*> instructions) {
  auto* const stock = Executor().build.Stock<decltype(Build)>();
  if (!IsMarked(instructions)) return stock(builder, std::move(instructions));
  const auto [followers, precedes] = Executor().dependencies(builder);
  if (!precedes->empty()) return stock(builder, std::move(instructions));  // built already
  if (std::all_of(instructions.begin(), instructions.end(), IsOnCpu)) {
    stock(builder, {});
    Chain(instructions.size(), followers.get(), precedes.get());
  } else {  // a device's streams wait for each other along the true dependencies
    stock(builder, std::move(instructions));
    Executor().add_sequence(builder);
  }
  return *followers;
}

std::unique_ptr<GarbageCollector> CreateCollector(const phi::Place& place,
                                                  const Instructions& instructions) {
  const bool prompt = place.GetType() == phi::AllocationType::CPU && IsMarked(instructions);
  // The place only picks the class, and an XPU's is the one that frees at once.
  return Executor().create_collector.Stock<decltype(CreateCollector)>()(
      prompt ? phi::Place(phi::AllocationType::XPU, 0) : place, instructions);
}

}  // namespace

bool HonourInOrderMarks() {
  static const bool honoured = [] {
    const ExecutorFunctions& executor = Executor();
    return executor.dependencies != nullptr && executor.add_sequence != nullptr &&
           executor.create_collector.RedirectTo(CreateCollector) &&
           executor.build.RedirectTo(Build);
  }();
  return honoured;
}

}  // namespace paddle_ext
