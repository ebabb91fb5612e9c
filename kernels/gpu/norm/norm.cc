#include "kernels/gpu/norm/norm.h"

#include "kernels/gpu/convert.h"
#include "kernels/gpu/norm/launches.h"
#include "kernels/gpu/workspace.h"

namespace paddle_ext::gpu {
namespace {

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

struct ForwardLayout {
  StagedColumns scale;
  StagedColumns bias;
};

struct BackwardLayout {
  StagedColumns scale;
  BlockSums sums;
};

ForwardLayout LayOut(const norm::Forward& problem, Workspace* workspace) {
  return {{problem.scale, problem.x.element, workspace},
          {problem.bias, problem.x.element, workspace}};
}

BackwardLayout LayOut(const norm::Backward& problem, Workspace* workspace) {
  const auto sums_for = [&](Span gradient) {
    return gradient.size > 0 ? workspace->Reserve<char>(BlockSumBytes(problem)) : nullptr;
  };
  return {{problem.scale, problem.x.element, workspace},
          {sums_for(problem.scale_grad), sums_for(problem.bias_grad)}};
}

template <typename Problem>
int64_t BytesFor(const Problem& problem) {
  Workspace sizes;
  if (problem.x.size > 0) LayOut(problem, &sizes);
  return sizes.bytes();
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
  LaunchNorm(problem, layout.scale.Stage(stream), bias, stream);
}

void Normalize(const norm::Backward& problem, Span workspace, Stream stream) {
  if (problem.x.size == 0 || (problem.x_grad == nullptr && !problem.has_column_sums())) return;
  Workspace arrays(workspace);
  const auto [scale, sums] = LayOut(problem, &arrays);
  arrays.RequireRoom();
  LaunchNorm(problem, scale.Stage(stream), sums, stream);
}

}  // namespace paddle_ext::gpu
