// What the tests need of CUDA beyond kernels/gpu.
#pragma once

#include <string>

#include "kernels/gpu/stream.h"

namespace harness {

using paddle_ext::gpu::Stream;

int DeviceCount();
std::string DescribeDevices();
// Ranks share the GPUs out between them.
void UseDeviceOfRank(int rank);
Stream CreateStream();
void DestroyStream(Stream stream);
void BeginCapture(Stream stream);
void EndCapture(Stream stream);
// Blocks the stream until the host sets `released`, which is pinned.
void Hang(int* released, Stream stream);

}  // namespace harness
