#include "generated/ops.h"
#include "infermeta/axis.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"
#include "runtime/distributed/gloo_network.h"

namespace ext_ops {
namespace {

using paddle_ext::Reduction;
using paddle_ext::comm::Collective;
using paddle_ext::comm::Kind;
using paddle_ext::comm::ParseReduction;
using phi::DenseTensor;

Collective Describe(Kind kind, const DenseTensor& x, Reduction reduction = Reduction::kSum) {
  Collective call{kind, paddle_ext::ElementOf(x.dtype()), reduction};
  call.ndim = x.dims().size();
  std::copy_n(x.dims().Get(), call.ndim, call.dims.begin());
  return call;
}

Collective AllReduce(const DenseTensor& x, const std::string& reduction) {
  return Describe(Kind::kAllReduce, x, ParseReduction(reduction));
}

Collective ReduceScatter(const DenseTensor& x, int axis, const std::string& reduction) {
  Collective call = Describe(Kind::kReduceScatter, x, ParseReduction(reduction));
  call.split_axis = ResolveAxis("axis", axis, x.dims());
  return call;
}

Collective AllGather(const DenseTensor& x, int axis, const DenseTensor& out) {
  Collective call = Describe(Kind::kAllGather, x);
  call.concat_axis = ResolveAxis("axis", axis, out.dims());
  return call;
}

Collective AllToAll(const DenseTensor& x, int split_axis, int concat_axis) {
  Collective call = Describe(Kind::kAllToAll, x);
  call.split_axis = ResolveAxis("split_axis", split_axis, x.dims());
  call.concat_axis = ResolveAxis("concat_axis", concat_axis, x.dims());
  return call;
}

// Paddle leaves an empty tensor without memory.
const void* DataOf(const DenseTensor& tensor) {
  return tensor.numel() > 0 ? tensor.data() : nullptr;
}

class Group {
 public:
  template <typename Context>
  Group(const Context& dev_ctx, int id, int nranks) : device_(paddle_ext::DeviceOf(dev_ctx)) {
    // Paddle makes no process group for one rank. Group 0 is all ranks, however many there are now.
    if (nranks == 1 && (id != 0 || !paddle_ext::HasProcessGroups())) return;
    group_ = device_->Group(id);
    if (group_->size() != nranks) {
      paddle_ext::Fail("the op was built for ", nranks, " rank(s), but process group ", id, " has ",
                       group_->size());
    }
  }

  paddle_ext::Device& device() const { return *device_; }

  // Returns the call's mark.
  int Run(const Collective& call, const void* input, void* output) const {
    if (group_ == nullptr) {
      device_->Copy(output, input, call.bytes());
      return 0;
    }
    group_->Run(call, input, output);
    return group_->NextMark();
  }

  void Forward(const Collective& call, const DenseTensor& x, DenseTensor* out,
               DenseTensor* mark) const {
    *device_->context().HostAlloc<int>(mark) = RunInto(call, x, out);
  }

  void Backward(Collective call, const DenseTensor& mark, const DenseTensor& out_grad,
                DenseTensor* x_grad) const {
    call.gradient_of = *mark.data<int>();
    RunInto(call, out_grad, x_grad);
  }

 private:
  int RunInto(const Collective& call, const DenseTensor& x, DenseTensor* out) const {
    return Run(call, DataOf(x), device_->context().Alloc(out, x.dtype()));
  }

  std::unique_ptr<paddle_ext::Device> device_;
  paddle_ext::Communicator* group_ = nullptr;
};

}  // namespace

template <typename T, typename Context>
void AllReduceKernel(const Context& dev_ctx, const DenseTensor& x, const std::string& reduction,
                     int group_id, int nranks, DenseTensor* /*out*/) {
  void* data = const_cast<void*>(DataOf(x));
  Group(dev_ctx, group_id, nranks).Run(AllReduce(x, reduction), data, data);
}

template <typename T, typename Context>
void AllReducedKernel(const Context& dev_ctx, const DenseTensor& x, const std::string& reduction,
                      int group_id, int nranks, DenseTensor* out, DenseTensor* mark) {
  Group(dev_ctx, group_id, nranks).Forward(AllReduce(x, reduction), x, out, mark);
}

template <typename T, typename Context>
void AllReducedGradKernel(const Context& dev_ctx, const DenseTensor& mark,
                          const DenseTensor& out_grad, const std::string& reduction, int group_id,
                          int nranks, DenseTensor* x_grad) {
  Group(dev_ctx, group_id, nranks).Backward(AllReduce(out_grad, reduction), mark, out_grad, x_grad);
}

template <typename T, typename Context>
void ReduceScatterKernel(const Context& dev_ctx, const DenseTensor& x, int axis,
                         const std::string& reduction, int group_id, int nranks, DenseTensor* out,
                         DenseTensor* mark) {
  Group(dev_ctx, group_id, nranks).Forward(ReduceScatter(x, axis, reduction), x, out, mark);
}

template <typename T, typename Context>
void ReduceScatterGradKernel(const Context& dev_ctx, const DenseTensor& mark,
                             const DenseTensor& out_grad, int axis, const std::string& reduction,
                             int group_id, int nranks, DenseTensor* x_grad) {
  const Group group(dev_ctx, group_id, nranks);
  group.Backward(AllGather(out_grad, axis, *x_grad), mark, out_grad, x_grad);
  if (ParseReduction(reduction) == Reduction::kMean && x_grad->numel() > 0) {
    group.device().Divide(paddle_ext::SpanOf(x_grad), nranks);
  }
}

template <typename T, typename Context>
void AllGatherKernel(const Context& dev_ctx, const DenseTensor& x, int axis, int group_id,
                     int nranks, DenseTensor* out, DenseTensor* mark) {
  Group(dev_ctx, group_id, nranks).Forward(AllGather(x, axis, *out), x, out, mark);
}

template <typename T, typename Context>
void AllGatherGradKernel(const Context& dev_ctx, const DenseTensor& /*x*/, const DenseTensor& mark,
                         const DenseTensor& out_grad, int axis, int group_id, int nranks,
                         DenseTensor* x_grad) {
  Group(dev_ctx, group_id, nranks)
      .Backward(ReduceScatter(out_grad, axis, "sum"), mark, out_grad, x_grad);
}

template <typename T, typename Context>
void AllToAllKernel(const Context& dev_ctx, const DenseTensor& x, int split_axis, int concat_axis,
                    int group_id, int nranks, DenseTensor* out, DenseTensor* mark) {
  Group(dev_ctx, group_id, nranks).Forward(AllToAll(x, split_axis, concat_axis), x, out, mark);
}

template <typename T, typename Context>
void AllToAllGradKernel(const Context& dev_ctx, const DenseTensor& mark,
                        const DenseTensor& out_grad, int split_axis, int concat_axis, int group_id,
                        int nranks, DenseTensor* x_grad) {
  // NOLINTNEXTLINE(readability-suspicious-call-argument): the gradient goes the other way
  const Collective call = AllToAll(out_grad, concat_axis, split_axis);
  Group(dev_ctx, group_id, nranks).Backward(call, mark, out_grad, x_grad);
}

PADDLE_EXT_INSTANTIATE_BOTH(AllReduceKernel);
PADDLE_EXT_INSTANTIATE_BOTH(AllReducedKernel);
PADDLE_EXT_INSTANTIATE_BOTH(AllReducedGradKernel);
PADDLE_EXT_INSTANTIATE_BOTH(ReduceScatterKernel);
PADDLE_EXT_INSTANTIATE_BOTH(ReduceScatterGradKernel);
PADDLE_EXT_INSTANTIATE_BOTH(AllGatherKernel);
PADDLE_EXT_INSTANTIATE_BOTH(AllGatherGradKernel);
PADDLE_EXT_INSTANTIATE_BOTH(AllToAllKernel);
PADDLE_EXT_INSTANTIATE_BOTH(AllToAllGradKernel);

}  // namespace ext_ops
