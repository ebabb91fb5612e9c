#include "kernels/comm/collective.h"

#include <algorithm>

#include "kernels/base/errors.h"

namespace paddle_ext::comm {
namespace {

constexpr std::array kKinds{"all_reduce", "reduce_scatter", "all_gather",
                            "all_to_all", "broadcast",      "reduce"};
constexpr std::array kReductions{"sum", "mean", "max", "min"};
constexpr std::array kRoutes{"one_shot", "two_shot", "hierarchical", "paddle"};
constexpr std::array kElements{"uint8",   "float16", "bfloat16", "float32",
                               "float64", "int32",   "int64"};

template <typename Enum, typename Names>
Enum Parse(const char* what, const Names& names, const std::string& name) {
  std::string known;
  for (size_t i = 0; i < names.size(); ++i) {
    if (name == names[i]) return static_cast<Enum>(i);
    known += Concat(i > 0 ? ", '" : "'", names[i], "'");
  }
  Fail(what, " must be one of ", known, ", got '", name, "'");
}

std::string Describe(const Collective& call) {
  std::string text = Concat(Name(call.kind), "(", kElements[static_cast<int>(call.element)], "[");
  for (int axis = 0; axis < call.ndim; ++axis)
    text += Concat(axis > 0 ? ", " : "", call.dims[axis]);
  text += ']';
  if (call.reduces()) text += Concat(", ", Name(call.reduction));
  if (call.kind == Kind::kReduce) text += Concat(", to member ", call.owner);
  if (call.splits()) text += Concat(", split along ", +call.split_axis);
  if (call.kind == Kind::kAllGather || call.kind == Kind::kAllToAll) {
    text += Concat(", joined along ", +call.concat_axis);
  }
  text += call.gradient_of != 0 ? Concat(") for the gradient of call ", +call.gradient_of) : ")";
  if (call.purpose == Purpose::kOptimizer) text += " for the optimizer";
  return text;
}

// With what else sets it apart from `other`.
std::string Contrast(const Collective& call, const Collective& other) {
  const std::string text = Describe(call);
  if (call.thread != other.thread) return text + " from another thread";
  return text == Describe(other) ? Concat(text, " by the route ", Name(call.route)) : text;
}

}  // namespace

const char* Name(Kind kind) { return kKinds[static_cast<int>(kind)]; }
const char* Name(Reduction reduction) { return kReductions[static_cast<int>(reduction)]; }
const char* Name(Route route) { return kRoutes[static_cast<int>(route)]; }

Element ParseElement(const std::string& name) { return Parse<Element>("dtype", kElements, name); }
Kind ParseKind(const std::string& name) { return Parse<Kind>("collective", kKinds, name); }
Reduction ParseReduction(const std::string& name) {
  return Parse<Reduction>("reduction", kReductions, name);
}
Route ParseRoute(const std::string& name) { return Parse<Route>("route", kRoutes, name); }

std::string ListRanks(const std::vector<int>& ranks) {
  constexpr size_t kMostListed = 8;
  std::string text;
  for (size_t i = 0; i < std::min(ranks.size(), kMostListed); ++i) {
    text += Concat(i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", "rank ", ranks[i]);
  }
  if (ranks.size() > kMostListed) text += Concat(" and ", ranks.size() - kMostListed, " more");
  return text;
}

std::string DescribeMismatch(const std::vector<Collective>& calls, const std::vector<int>& names) {
  const auto votes = [&](const Collective& call) {
    return std::count(calls.begin(), calls.end(), call);
  };
  const auto callers = [&](const Collective& call) {
    std::vector<int> ranks;
    for (size_t i = 0; i < calls.size(); ++i) {
      if (calls[i] == call) ranks.push_back(names[i]);
    }
    return ListRanks(ranks);
  };
  const Collective& common =
      *std::max_element(calls.begin(), calls.end(),
                        [&](const auto& a, const auto& b) { return votes(a) < votes(b); });

  std::string text;
  for (auto call = calls.begin(); call != calls.end(); ++call) {
    if (*call == common || std::find(calls.begin(), call, *call) != call) continue;
    text += Concat(callers(*call), " called ", Contrast(*call, common), ", ");
  }
  text += Concat("but ", callers(common), " called ", Describe(common));
  const auto is_other_thread = [&](const Collective& call) { return call.thread != common.thread; };
  if (std::any_of(calls.begin(), calls.end(), is_other_thread)) {
    text +=
        ". Threads that share a group reach it in no order that the ranks agree on, so give each "
        "thread a group of its own. If these threads do the same work, give them a name that no "
        "other thread has, with Thread's name or ThreadPoolExecutor's thread_name_prefix";
  }
  return text;
}

}  // namespace paddle_ext::comm
