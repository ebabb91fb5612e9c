// Lets the GPU's ForEachElement take a Random.
#pragma once

#include "kernels/base/random.h"
#include "kernels/gpu/places.cuh"

namespace paddle_ext {

__device__ inline bool IsAligned(Random /*random*/) { return true; }

template <int kCount>
struct gpu::Held<Random, kCount> {
  Random random;
  int64_t at;

  __device__ static Held Start(Random random, gpu::Place place) { return {random, place.at}; }
  __device__ Draws operator[](int i) const { return random[at + i]; }
  __device__ void Finish(gpu::Place /*place*/) const {}
};

}  // namespace paddle_ext
