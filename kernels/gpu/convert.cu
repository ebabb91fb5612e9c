#include "kernels/gpu/convert.h"

#include "kernels/base/loops.cuh"
#include "kernels/gpu/packs.cuh"
#include "kernels/gpu/tiles.h"

namespace paddle_ext::gpu {
namespace {

struct Constant {
  float value;

  __device__ void operator()(float& out) const { out = value; }
};

struct Identity {
  __device__ void operator()(float& out, float x) const { out = x; }
};

struct Plus {
  __device__ void operator()(float& out, float x, float y) const { out = x + y; }
};

struct PackTable {
  const Conversion* conversions;
  Tiling tiling;
};

__device__ void ConvertTile(const Conversion& conversion, int64_t offset) {
  const int size = TileSize(conversion.to.size, offset);
  VisitFloats(conversion.to, offset, [&](auto* to) {
    VisitFloats(conversion.from, offset, [&](const auto* from) { ScaleTile(to, from, size, 1); });
  });
}

__global__ void __launch_bounds__(kThreads) PackKernel(PackTable table) {
  const TilePlace place = table.tiling.Find(BlockIndex());
  ConvertTile(table.conversions[place.tensor], place.offset);
}

void RequireFloats(Span span) {
  const Element element = span.element;
  if (span.size > 0 && element != Element::kFloat32 && element != Element::kFloat16 &&
      element != Element::kBFloat16) {
    Fail<TypeError>("only float32, float16 and bfloat16 can be filled or converted");
  }
}

void RequireConvertible(const Conversion& conversion) {
  RequireFloats(conversion.to);
  RequireFloats(conversion.from);
  if (conversion.to.size != conversion.from.size) {
    Fail("cannot convert ", conversion.from.size, " elements into ", conversion.to.size);
  }
}

}  // namespace

void Zero(Span to, Stream stream) {
  if (to.size > 0) Check(cudaMemsetAsync(to.data, 0, to.bytes(), stream), "zero a buffer");
}

void Fill(Span to, float value, Stream stream) {
  RequireFloats(to);
  VisitFloats(to, [&](auto* out) { ForEachElement(stream, to.size, Constant{value}, out); });
}

void Convert(Span to, Span from, Stream stream) {
  RequireConvertible({to, from});
  VisitFloats(to, [&](auto* out) {
    VisitFloats(from, [&](const auto* x) { ForEachElement(stream, to.size, Identity{}, out, x); });
  });
}

void Add(Span to, Span from, Stream stream) {
  RequireConvertible({to, from});
  VisitFloats(to, [&](auto* out) {
    const auto* before = out;
    VisitFloats(from,
                [&](const auto* x) { ForEachElement(stream, to.size, Plus{}, out, before, x); });
  });
}

void Pack(const std::vector<Conversion>& conversions, const Scratch& scratch, Stream stream) {
  if (conversions.empty()) return;
  for (const Conversion& conversion : conversions) RequireConvertible(conversion);
  const PackTable table = Workspace::Build(scratch, stream, [&](Workspace* workspace) {
    const auto size_of = [](const Conversion& conversion) { return conversion.to.size; };
    return PackTable{workspace->Stage(conversions), Tiling::Stage(conversions, size_of, workspace)};
  });
  Launch(PackKernel, table.tiling.tiles, stream, table);
}

}  // namespace paddle_ext::gpu
