// One collective gathers all weights of a layer, and one reduces all their gradients. Each is begun
// by one op and ended by another, so that on the CPU the program runs on in between.
#include "infermeta/layer_weights.h"

#include "generated/ops.h"
#include "runtime/device/device.h"
#include "runtime/device/tensors.h"
#include "runtime/distributed/background.h"

namespace ext_ops {
namespace {

using paddle_ext::comm::Collective;
using paddle_ext::comm::Kind;
using DenseList = std::vector<const phi::DenseTensor*>;

// Copies between tensors and the segments of a message.
class Courier {
 public:
  using Span = paddle_ext::Span;

  template <typename Context>
  Courier(const Context& dev_ctx, const DenseList& tensors, const std::vector<int>& axes,
          const std::vector<int64_t>& lengths, int group_id, int nranks)
      : device_(paddle_ext::DeviceOf(dev_ctx)),
        layout_(ShapesOf(tensors), axes, lengths, nranks),
        element_(paddle_ext::ElementOf(tensors[0]->dtype())),
        group_id_(group_id),
        group_(device_->Group(group_id)),
        on_gpu_(paddle_ext::kIsGpu<Context>) {
    if (group_->size() != nranks) {
      paddle_ext::Fail("the op was built for ", nranks, " ranks, but process group ", group_id,
                       " has ", group_->size());
    }
  }

  int rank() const { return group_->rank(); }

  Span Segments(const phi::DenseTensor& buffer) const {
    return {const_cast<void*>(buffer.data()), buffer.numel() / SizeOf(element_), element_};
  }
  Span Segment(const phi::DenseTensor& buffer, int rank) const {
    return Segments(buffer).Part(rank * layout_.segment, layout_.segment);
  }

  // Pairs this rank's piece of a weight with its place in `segment`.
  void PairPiece(size_t index, const phi::DenseTensor& piece, Span segment) {
    const WeightCut& cut = layout_.cuts[index];
    const int64_t size = cut.outer * layout_.Length(cut, rank()) * cut.inner;
    if (piece.numel() != size) {
      paddle_ext::Fail("pieces[", index, "] has ", piece.numel(),
                       " elements, but this rank's piece should have ", size);
    }
    pairs_.emplace_back(paddle_ext::SpanOf(&piece), segment.Part(cut.offset, size));
  }

  // Pairs every piece of a whole tensor with its place among the segments of `buffer`.
  void PairWhole(size_t index, const phi::DenseTensor& whole, const phi::DenseTensor& buffer) {
    const WeightCut& cut = layout_.cuts[index];
    const Span elements = paddle_ext::SpanOf(&whole);
    for (int rank = 0; rank < layout_.ranks; ++rank) {
      const int64_t run = layout_.Length(cut, rank) * cut.inner;
      const Span segment = Segment(buffer, rank);
      for (int64_t row = 0; row < cut.outer; ++row) {
        const int64_t begin = (row * cut.length + layout_.Begin(cut, rank)) * cut.inner;
        pairs_.emplace_back(elements.Part(begin, run), segment.Part(cut.offset + row * run, run));
      }
    }
  }

  // Into `segments`, of which shorter pieces leave gaps.
  void Pack(Span segments) {
    const auto is_uneven = [this](const WeightCut& cut) { return cut.length % layout_.ranks != 0; };
    if (std::any_of(layout_.cuts.begin(), layout_.cuts.end(), is_uneven)) device_->Zero(segments);
    for (auto& [tensor, place] : pairs_) std::swap(tensor, place);
    CopyPairs();
  }
  void Unpack() { CopyPairs(); }

  // `buffer` receives the result. A GPU queues the call with its other work, since two
  // communicators that run at once can deadlock there.
  void Start(const Collective& call, const phi::DenseTensor& source, Span input,
             const phi::DenseTensor& buffer) {
    auto work = [call, input, source, result = buffer](paddle_ext::Communicator* group) mutable {
      group->Run(call, input.data, result.data());
    };
    if (on_gpu_) {
      work(group_);
    } else {
      paddle_ext::StartInBackground(group_id_, buffer.data(), std::move(work));
    }
  }
  void Await(const phi::DenseTensor& buffer) const {
    if (!on_gpu_) paddle_ext::AwaitBackground(group_id_, buffer.data());
  }

 private:
  // To the first of each pair.
  void CopyPairs() {
    std::vector<paddle_ext::Device::Move> moves;
    for (const auto& [to, from] : pairs_) {
      if (element_ == paddle_ext::Element::kFloat64) {
        device_->Copy(to.data, from.data, to.bytes());
      } else {
        moves.push_back({to, from});
      }
    }
    device_->CopyAll(moves);
  }

  std::unique_ptr<paddle_ext::Device> device_;
  LayerLayout layout_;
  paddle_ext::Element element_;
  int group_id_;
  paddle_ext::Communicator* group_;
  bool on_gpu_;
  std::vector<std::pair<Span, Span>> pairs_;
};

std::vector<phi::DenseTensor> AllContiguous(const DenseList& tensors) {
  std::vector<phi::DenseTensor> result;
  result.reserve(tensors.size());
  for (const phi::DenseTensor* tensor : tensors) result.push_back(paddle_ext::Contiguous(*tensor));
  return result;
}

}  // namespace

template <typename T, typename Context>
void FetchWeightsKernel(const Context& dev_ctx, const DenseList& pieces,
                        const std::vector<int>& axes, const std::vector<int64_t>& lengths,
                        int group_id, int nranks, phi::DenseTensor* buffer) {
  Courier courier(dev_ctx, pieces, axes, lengths, group_id, nranks);
  dev_ctx.template Alloc<uint8_t>(buffer);
  const paddle_ext::Span own = courier.Segment(*buffer, courier.rank());
  const auto dense = AllContiguous(pieces);
  for (size_t i = 0; i < dense.size(); ++i) courier.PairPiece(i, dense[i], own);
  courier.Pack(own);
  courier.Start(Collective::Of(Kind::kAllGather, own), *buffer, own, *buffer);
}

template <typename T, typename Context>
void ReceiveWeightsKernel(const Context& dev_ctx, const phi::DenseTensor& buffer,
                          const DenseList& pieces, const std::vector<int>& axes,
                          const std::vector<int64_t>& lengths, int group_id, int nranks,
                          std::vector<phi::DenseTensor*> weights) {
  Courier courier(dev_ctx, pieces, axes, lengths, group_id, nranks);
  courier.Await(buffer);
  for (size_t i = 0; i < weights.size(); ++i) {
    dev_ctx.template Alloc<T>(weights[i]);
    courier.PairWhole(i, *weights[i], buffer);
  }
  courier.Unpack();
}

template <typename T, typename Context>
void SendGradientsKernel(const Context& dev_ctx, const DenseList& gradients,
                         const std::vector<int>& axes, const std::vector<int64_t>& lengths,
                         int group_id, int nranks, phi::DenseTensor* buffer) {
  Courier courier(dev_ctx, gradients, axes, lengths, group_id, nranks);
  dev_ctx.template Alloc<uint8_t>(buffer);
  phi::DenseTensor message;
  message.Resize({buffer->numel() * nranks});
  dev_ctx.template Alloc<uint8_t>(&message);
  const auto dense = AllContiguous(gradients);
  for (size_t i = 0; i < dense.size(); ++i) courier.PairWhole(i, dense[i], message);
  const paddle_ext::Span all = courier.Segments(message);
  courier.Pack(all);
  const auto call = Collective::Of(Kind::kReduceScatter, all, paddle_ext::Reduction::kMean);
  courier.Start(call, message, all, *buffer);
}

template <typename T, typename Context>
void ReceiveGradientsKernel(const Context& dev_ctx, const phi::DenseTensor& buffer,
                            const DenseList& pieces, const std::vector<int>& axes,
                            const std::vector<int64_t>& lengths, int group_id, int nranks,
                            std::vector<phi::DenseTensor*> gradients) {
  Courier courier(dev_ctx, pieces, axes, lengths, group_id, nranks);
  courier.Await(buffer);
  for (size_t i = 0; i < gradients.size(); ++i) {
    dev_ctx.template Alloc<T>(gradients[i]);
    courier.PairPiece(i, *gradients[i], courier.Segments(buffer));
  }
  courier.Unpack();
}

PADDLE_EXT_INSTANTIATE_BOTH(FetchWeightsKernel);
PADDLE_EXT_INSTANTIATE_BOTH(ReceiveWeightsKernel);
PADDLE_EXT_INSTANTIATE_BOTH(SendGradientsKernel);
PADDLE_EXT_INSTANTIATE_BOTH(ReceiveGradientsKernel);

}  // namespace ext_ops
