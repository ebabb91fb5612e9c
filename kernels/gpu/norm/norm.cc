#include "kernels/gpu/norm/norm.h"

#include <algorithm>

#include "kernels/gpu/convert.h"
#include "kernels/gpu/norm/launches.h"
#include "kernels/gpu/workspace.h"
#include "kernels/norm/row.h"

namespace paddle_ext::gpu {
namespace {

constexpr int64_t kPackBytes = 16;

// The kernels read x's own type and float32. Columns of another half type are converted first.
class StagedColumns {
 public:
  StagedColumns(Span given, Element of_x, Workspace* workspace) : given_(given), staged_(given) {
    if (given.size == 0 || given.element == of_x || given.element == Element::kFloat32) return;
    staged_ = {workspace->Reserve<float>(given.size), given.size, Element::kFloat32};
  }

  Columns Stage(Stream stream) const {
    if (given_.size == 0) return {};
    if (staged_.element != given_.element) Convert(staged_, given_, stream);
    return {staged_.data, staged_.element == Element::kFloat32};
  }

 private:
  Span given_;
  Span staged_;
};

template <typename Real>
Slabs LayOutSlabs(const norm::Backward& problem, Workspace* workspace) {
  // Enough threads to fill a GPU, as long as a slab's own sums stay a small part of its traffic and
  // there are few enough slabs to add up quickly.
  constexpr int64_t kThreadsWanted = 1 << 17;
  constexpr int64_t kFewestRows = 16;
  constexpr int64_t kMostSlabs = 2048;
  const int64_t packs = CeilDiv(problem.x.Part(0, problem.width).bytes(), kPackBytes);
  const int64_t wanted = std::min(CeilDiv(kThreadsWanted, packs), kMostSlabs);
  const int64_t rows = std::max(CeilDiv(problem.rows(), wanted), kFewestRows);
  const int64_t count = CeilDiv(problem.rows(), rows);
  const auto sums_for = [&](Span gradient) {
    return gradient.size > 0 ? workspace->Reserve<Real>(count * gradient.size) : nullptr;
  };
  return {count, rows, workspace->Reserve<norm::Normalizer<Real>>(problem.rows()),
          sums_for(problem.scale_grad), sums_for(problem.bias_grad)};
}

struct ForwardLayout {
  StagedColumns scale;
  StagedColumns bias;
};

struct BackwardLayout {
  StagedColumns scale;
  Slabs slabs;
};

ForwardLayout LayOut(const norm::Forward& problem, Workspace* workspace) {
  return {{problem.scale, problem.x.element, workspace},
          {problem.bias, problem.x.element, workspace}};
}

BackwardLayout LayOut(const norm::Backward& problem, Workspace* workspace) {
  const auto slabs =
      problem.x.element == Element::kFloat64 ? LayOutSlabs<double> : LayOutSlabs<float>;
  return {{problem.scale, problem.x.element, workspace},
          problem.has_column_sums() ? slabs(problem, workspace) : Slabs{}};
}

template <typename Problem>
int64_t BytesFor(const Problem& problem) {
  Workspace sizes;
  if (problem.x.size > 0) LayOut(problem, &sizes);
  return sizes.bytes();
}

// `first` and `second` are the other arrays that the kernels move in packs.
NormInput InputOf(const norm::Problem& problem, Columns scale, const void* first,
                  const void* second) {
  bool packed = problem.x.Part(0, problem.width).bytes() % kPackBytes == 0;
  for (const void* array : {static_cast<const void*>(problem.x.data), scale.data, first, second}) {
    packed = packed && reinterpret_cast<uintptr_t>(array) % kPackBytes == 0;
  }
  return {problem.x.element,
          problem.x.data,
          problem.rows(),
          problem.width,
          packed,
          scale,
          problem.centred,
          1 / static_cast<double>(problem.width),
          problem.epsilon};
}

}  // namespace

int64_t WorkspaceBytes(const norm::Forward& problem) { return BytesFor(problem); }
int64_t WorkspaceBytes(const norm::Backward& problem) { return BytesFor(problem); }

void Normalize(const norm::Forward& problem, Span workspace, Stream stream) {
  if (problem.x.size == 0) return;
  Workspace arrays(workspace);
  const ForwardLayout layout = LayOut(problem, &arrays);
  arrays.RequireRoom();
  const Columns bias = layout.bias.Stage(stream);
  const NormInput in = InputOf(problem, layout.scale.Stage(stream), bias.data, problem.out);
  LaunchNormForward(in, bias, problem.out, stream);
}

void Normalize(const norm::Backward& problem, Span workspace, Stream stream) {
  if (problem.x.size == 0 || (problem.x_grad == nullptr && !problem.has_column_sums())) return;
  Workspace arrays(workspace);
  const auto [scale, slabs] = LayOut(problem, &arrays);
  arrays.RequireRoom();
  const NormInput in = InputOf(problem, scale.Stage(stream), problem.out_grad, problem.x_grad);
  LaunchNormBackward(in, problem.out_grad, problem.x_grad, slabs.normalizers, stream);
  if (problem.has_column_sums()) {
    LaunchColumnSums(in, problem.out_grad, slabs, problem.scale_grad, problem.bias_grad, stream);
  }
}

}  // namespace paddle_ext::gpu
