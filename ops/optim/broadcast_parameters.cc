#include <sstream>

#include "generated/ops.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"
#include "runtime/op/meta.h"

namespace ext_ops {
namespace {

namespace meta = paddle_ext::meta;
using paddle_ext::Communicator;
using paddle_ext::Concat;
using paddle_ext::Device;
using paddle_ext::Element;
using paddle_ext::Span;
using phi::DenseTensor;

// One fact a line.
std::string DescribeModel(const std::vector<const DenseTensor*>& param,
                          const std::vector<std::string>& roles,
                          const std::vector<std::string>& settings) {
  std::string text = Concat(param.size(), " parameters\n");
  for (const std::string& setting : settings) text += setting + "\n";
  for (size_t i = 0; i < param.size(); ++i) {
    text += Concat("param[", i, "] = ", meta::Show(param[i]->dtype()), meta::Show(param[i]->dims()),
                   " (", roles[i], ")\n");
  }
  return text;
}

// Runs an in-place collective on bytes of the host, which a GPU's group cannot reach.
void Exchange(Device* device, Communicator* group, void (Communicator::*collective)(Span),
              void* host, size_t size) {
  const auto bytes = static_cast<int64_t>(size);
  DenseTensor copy;
  copy.Resize({bytes});
  void* data = device->context().Alloc(&copy, phi::DataType::UINT8);
  device->Upload(data, host, bytes);
  (group->*collective)({data, bytes, Element::kByte});
  device->Download(host, data, bytes);
}

std::string FromFirstRank(Device* device, Communicator* group, std::string text) {
  size_t size = text.size();
  Exchange(device, group, &Communicator::Broadcast, &size, sizeof(size));
  text.resize(size);
  Exchange(device, group, &Communicator::Broadcast, text.data(), size);
  return text;
}

std::string FirstDifference(const std::string& own, const std::string& first, int rank) {
  std::istringstream own_lines(own);
  std::istringstream first_lines(first);
  while (own_lines || first_lines) {
    std::string own_line;
    std::string first_line;
    std::getline(own_lines, own_line);
    std::getline(first_lines, first_line);
    if (own_line != first_line) {
      return Concat("rank ", rank, " has ", own_line, ", but rank 0 has ", first_line);
    }
  }
  return "";
}

// Every rank raises the same error, so that none is left waiting for the others.
void RequireSameModel(Device* device, Communicator* group, const std::string& model) {
  constexpr size_t kReportSize = 512;
  const std::string difference =
      FirstDifference(model, FromFirstRank(device, group, model), group->rank());
  std::string reports(kReportSize * group->size(), '\0');
  difference.copy(&reports[kReportSize * group->rank()], kReportSize - 1);
  Exchange(device, group, &Communicator::AllGather, reports.data(), reports.size());
  if (const size_t at = reports.find_first_not_of('\0'); at != std::string::npos) {
    paddle_ext::Fail("the ranks built different models: ", &reports[at]);
  }
}

}  // namespace

template <typename T, typename Context>
void BroadcastParametersKernel(const Context& dev_ctx, const std::vector<const DenseTensor*>& param,
                               const std::vector<std::string>& roles,
                               const std::vector<std::string>& settings, int group_id,
                               std::vector<DenseTensor*> param_out) {
  const auto device = paddle_ext::DeviceOf(dev_ctx);
  Communicator* group = device->Group(group_id);
  RequireSameModel(device.get(), group, DescribeModel(param, roles, settings));
  for (size_t i = 0; i < param.size(); ++i) {
    if (param[i]->numel() == 0) continue;
    if (!param[i]->initialized()) paddle_ext::Fail("param[", i, "] has no data");
    DenseTensor values = paddle_ext::Contiguous(*param[i]);
    group->Broadcast({values.data(), paddle_ext::BytesOf(values), Element::kByte});
    paddle_ext::Mutable(param[i])->ShareDataWith(values);
    param_out[i]->ShareDataWith(values);
  }
}

PADDLE_EXT_INSTANTIATE_BOTH(BroadcastParametersKernel);

}  // namespace ext_ops
