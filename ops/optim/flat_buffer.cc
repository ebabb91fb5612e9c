#include "ops/optim/flat_buffer.h"

#include <algorithm>
#include <utility>

#include "runtime/device/tensors.h"

namespace ext_ops {
namespace {

using paddle_ext::BytesOf;
using phi::DenseTensor;

uintptr_t Address(const DenseTensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.Holder()->ptr()) + tensor.offset();
}

DenseTensor Copy(paddle_ext::Device* device, const DenseTensor& tensor) {
  DenseTensor copy;
  copy.Resize(tensor.dims());
  device->Copy(device->context().Alloc(&copy, tensor.dtype()), tensor.data(), BytesOf(tensor));
  return copy;
}

}  // namespace

bool IsViewAt(const DenseTensor& tensor, const DenseTensor& flat, int64_t begin) {
  return tensor.initialized() &&
         Address(tensor) == Address(flat) + begin * phi::SizeOf(flat.dtype()) &&
         tensor.meta().is_contiguous();
}

bool Overlaps(const DenseTensor& tensor, const DenseTensor& flat) {
  return Address(tensor) < Address(flat) + BytesOf(flat) &&
         Address(flat) < Address(tensor) + BytesOf(tensor);
}

void Adopt(paddle_ext::Device* device, const std::vector<Member>& members) {
  // Read everything before writing anything: a member may be a view of another member's place,
  // and two members may be one tensor.
  std::vector<DenseTensor> sources(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    if (!members[i].input->initialized()) continue;
    sources[i] = paddle_ext::Contiguous(*members[i].input);
    if (Overlaps(sources[i], *members[i].flat)) sources[i] = Copy(device, sources[i]);
  }
  std::vector<paddle_ext::Device::Move> moves;
  for (size_t i = 0; i < members.size(); ++i) {
    if (!sources[i].initialized()) continue;
    const paddle_ext::Span from = paddle_ext::SpanOf(&sources[i]);
    const auto to = paddle_ext::SpanOf(members[i].flat).Part(members[i].begin, from.size);
    to.element == from.element ? moves.push_back({to, from}) : device->Convert(to, from);
  }
  device->CopyAll(moves);
  for (const Member& member : members) {
    if (member.output == nullptr) continue;
    DenseTensor* view = paddle_ext::Mutable(member.input);
    paddle_ext::PointInto(*member.flat, member.begin, member.dims, view);
    if (member.output != view) member.output->ShareDataWith(*view);
  }
}

void RequireDistinctParams(const std::vector<const DenseTensor*>& params) {
  std::vector<std::pair<uintptr_t, size_t>> addresses;
  addresses.reserve(params.size());
  for (size_t i = 0; i < params.size(); ++i) {
    if (!params[i]->initialized()) paddle_ext::Fail("param[", i, "] has no data");
    addresses.emplace_back(Address(*params[i]), i);
  }
  std::sort(addresses.begin(), addresses.end());
  for (size_t i = 1; i < addresses.size(); ++i) {
    if (addresses[i].first == addresses[i - 1].first) {
      paddle_ext::Fail("param[", addresses[i].second, "] repeats param[", addresses[i - 1].second,
                       "]: they share their memory. List a tied parameter once");
    }
  }
}

}  // namespace ext_ops
