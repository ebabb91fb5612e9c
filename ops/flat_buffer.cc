#include "ops/flat_buffer.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/tensors.h"

namespace ext_ops {
namespace {

using phi::DenseTensor;

uintptr_t Address(const DenseTensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.Holder()->ptr()) + tensor.offset();
}

size_t Bytes(const DenseTensor& tensor) { return tensor.numel() * phi::SizeOf(tensor.dtype()); }

DenseTensor Copy(const phi::CPUContext& dev_ctx, const DenseTensor& tensor) {
  DenseTensor copy;
  copy.Resize(tensor.dims());
  std::memcpy(dev_ctx.Alloc(&copy, tensor.dtype()), tensor.data(), Bytes(tensor));
  return copy;
}

}  // namespace

bool IsViewAt(const DenseTensor& tensor, const DenseTensor& flat, int64_t begin) {
  return tensor.initialized() &&
         Address(tensor) == Address(flat) + begin * phi::SizeOf(flat.dtype()) &&
         tensor.meta().is_contiguous();
}

bool Overlaps(const DenseTensor& tensor, const DenseTensor& flat) {
  return Address(tensor) < Address(flat) + Bytes(flat) &&
         Address(flat) < Address(tensor) + Bytes(tensor);
}

void Adopt(const phi::CPUContext& dev_ctx, const std::vector<Member>& members) {
  // Read everything before writing anything: a member may be a view of another member's place,
  // and two members may be one tensor.
  std::vector<DenseTensor> sources(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    if (!members[i].input->initialized()) continue;
    sources[i] = paddle_ext::Contiguous(*members[i].input);
    if (Overlaps(sources[i], *members[i].flat)) sources[i] = Copy(dev_ctx, sources[i]);
  }
  for (size_t i = 0; i < members.size(); ++i) {
    const Member& member = members[i];
    const DenseTensor source = std::move(sources[i]);  // freed as we go
    DenseTensor place;
    DenseTensor* view = member.output != nullptr ? paddle_ext::Mutable(member.input) : &place;
    paddle_ext::PointInto(*member.flat, member.begin, member.dims, view);
    if (source.initialized()) std::memcpy(view->data(), source.data(), Bytes(source));
    if (member.output != nullptr && member.output != view) member.output->ShareDataWith(*view);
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
