#include "infermeta/collectives.h"

#include <cstring>

#include "generated/ops.h"
#include "kernels/cpu/machine.h"
#include "runtime/process_group.h"
#include "runtime/tensors.h"

namespace ext_ops {
namespace {

using paddle_ext::Reduction;
using paddle_ext::Span;
using paddle_ext::comm::Collective;
using paddle_ext::comm::Kind;
using paddle_ext::comm::ParseReduction;
using phi::CPUContext;
using phi::DenseTensor;

Collective Describe(Kind kind, const DenseTensor& x, Reduction reduction = Reduction::kSum) {
  Collective call{kind, paddle_ext::ElementOf(x.dtype()), reduction};
  call.ndim = x.dims().size();
  std::copy_n(x.dims().Get(), call.ndim, call.dims.begin());
  return call;
}

// Paddle leaves an empty tensor without memory.
const void* DataOf(const DenseTensor& tensor) {
  return tensor.numel() > 0 ? tensor.data() : nullptr;
}

void Run(const Collective& call, int group_id, int nranks, const void* input, void* output) {
  if (nranks == 1) {  // Paddle makes no process group for one rank
    if (call.bytes() > 0 && input != output) std::memcpy(output, input, call.bytes());
    return;
  }
  paddle_ext::Communicator* group = paddle_ext::GroupCommunicator(group_id);
  if (group->size() != nranks) {
    paddle_ext::Fail("the op was built for ", nranks, " ranks, but process group ", group_id,
                     " has ", group->size());
  }
  group->Run(call, input, output);
}

void RunInto(const CPUContext& dev_ctx, const Collective& call, int group_id, int nranks,
             const DenseTensor& x, DenseTensor* out) {
  Run(call, group_id, nranks, DataOf(x), dev_ctx.Alloc(out, x.dtype()));
}

void Divide(Span values, int ranks) {
  const void* source = values.data;
  paddle_ext::cpu::Machine().loops().combine(
      {&source, 1, values, nullptr, Reduction::kMean, ranks});
}

}  // namespace

template <typename T, typename Context>
void AllReduceKernel(const Context& /*dev_ctx*/, const DenseTensor& x, const std::string& reduction,
                     int group_id, int nranks, DenseTensor* /*out*/) {
  void* data = const_cast<void*>(DataOf(x));
  Run(Describe(Kind::kAllReduce, x, ParseReduction(reduction)), group_id, nranks, data, data);
}

template <typename T, typename Context>
void AllReducedKernel(const Context& dev_ctx, const DenseTensor& x, const std::string& reduction,
                      int group_id, int nranks, DenseTensor* out) {
  RunInto(dev_ctx, Describe(Kind::kAllReduce, x, ParseReduction(reduction)), group_id, nranks, x,
          out);
}

template <typename T, typename Context>
void AllReducedGradKernel(const Context& dev_ctx, const DenseTensor& out_grad,
                          const std::string& reduction, int group_id, int nranks,
                          DenseTensor* x_grad) {
  AllReducedKernel<T>(dev_ctx, out_grad, reduction, group_id, nranks, x_grad);
}

template <typename T, typename Context>
void ReduceScatterKernel(const Context& dev_ctx, const DenseTensor& x, int axis,
                         const std::string& reduction, int group_id, int nranks, DenseTensor* out) {
  Collective call = Describe(Kind::kReduceScatter, x, ParseReduction(reduction));
  call.split_axis = ResolveAxis("axis", axis, x.dims());
  RunInto(dev_ctx, call, group_id, nranks, x, out);
}

template <typename T, typename Context>
void AllGatherKernel(const Context& dev_ctx, const DenseTensor& x, int axis, int group_id,
                     int nranks, DenseTensor* out) {
  Collective call = Describe(Kind::kAllGather, x);
  call.concat_axis = ResolveAxis("axis", axis, out->dims());
  RunInto(dev_ctx, call, group_id, nranks, x, out);
}

template <typename T, typename Context>
void ReduceScatterGradKernel(const Context& dev_ctx, const DenseTensor& out_grad, int axis,
                             const std::string& reduction, int group_id, int nranks,
                             DenseTensor* x_grad) {
  AllGatherKernel<T>(dev_ctx, out_grad, axis, group_id, nranks, x_grad);
  if (ParseReduction(reduction) == Reduction::kMean && x_grad->numel() > 0) {
    Divide(paddle_ext::SpanOf(x_grad), nranks);
  }
}

template <typename T, typename Context>
void AllGatherGradKernel(const Context& dev_ctx, const DenseTensor& /*x*/,
                         const DenseTensor& out_grad, int axis, int group_id, int nranks,
                         DenseTensor* x_grad) {
  ReduceScatterKernel<T>(dev_ctx, out_grad, axis, "sum", group_id, nranks, x_grad);
}

template <typename T, typename Context>
void AllToAllKernel(const Context& dev_ctx, const DenseTensor& x, int split_axis, int concat_axis,
                    int group_id, int nranks, DenseTensor* out) {
  Collective call = Describe(Kind::kAllToAll, x);
  call.split_axis = ResolveAxis("split_axis", split_axis, x.dims());
  call.concat_axis = ResolveAxis("concat_axis", concat_axis, x.dims());
  RunInto(dev_ctx, call, group_id, nranks, x, out);
}

template <typename T, typename Context>
void AllToAllGradKernel(const Context& dev_ctx, const DenseTensor& out_grad, int split_axis,
                        int concat_axis, int group_id, int nranks, DenseTensor* x_grad) {
  // NOLINTNEXTLINE(readability-suspicious-call-argument): the gradient goes the other way
  AllToAllKernel<T>(dev_ctx, out_grad, concat_axis, split_axis, group_id, nranks, x_grad);
}

PADDLE_EXT_INSTANTIATE(AllReduceKernel);
PADDLE_EXT_INSTANTIATE(AllReducedKernel);
PADDLE_EXT_INSTANTIATE(AllReducedGradKernel);
PADDLE_EXT_INSTANTIATE(ReduceScatterKernel);
PADDLE_EXT_INSTANTIATE(ReduceScatterGradKernel);
PADDLE_EXT_INSTANTIATE(AllGatherKernel);
PADDLE_EXT_INSTANTIATE(AllGatherGradKernel);
PADDLE_EXT_INSTANTIATE(AllToAllKernel);
PADDLE_EXT_INSTANTIATE(AllToAllGradKernel);

}  // namespace ext_ops
