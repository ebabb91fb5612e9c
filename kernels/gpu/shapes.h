// The launch shapes that decide the kernels' speed, as tuned on an H200. `tools/check_gpu.py sweep`
// times other values.
#pragma once

namespace paddle_ext::gpu::shapes {

// How many elements of a tensor one block takes, in the optimizer and when tensors are packed.
constexpr int kTile = 8192;

// How many 128-bit packs each thread has in flight, for the gradient's norm and in a loop over
// elements.
constexpr int kSquarePacks = 4;
constexpr int kElementPacks = 4;

// The norms: the threads of a block, unless one row needs more, and the packs of a row that each
// thread holds. A multiprocessor has room for `Resident` threads, which limits their registers.
constexpr int kForwardThreads = 64;
constexpr int kForwardPacks = 4;
constexpr int kForwardResident = 1024;
// Here a thread also holds two sums for each of its columns, so it is those that are limited.
constexpr int kBackwardThreads = 256;
constexpr int kBackwardColumns = 16;
constexpr int kBackwardResident = 512;
// A thread whose part of a row has no more bytes than this loads it a turn early. So many turns
// before it loads a row, it asks the cache for it.
constexpr int kBackwardEarlyBytes = 64;
constexpr int kBackwardLead = 0;

// The loss: the packs of a row that a thread has in flight, and `Resident` as above.
constexpr int kLossPacks = 4;
constexpr int kLossResident = 1024;

// Formulas: the most columns that a thread takes of a row, or of one that is reduced, and the most
// short rows. If all tensors are alike, it has several packs of four in flight.
constexpr int kFormulaColumns = 64;
constexpr int kFormulaRowColumns = 32;
constexpr int kFormulaRows = 8;
constexpr int kFormulaPacks = 2;
// So many turns before it loads them, it asks the cache for them.
constexpr int kFormulaLead = 1;
// A multiprocessor has room for so many blocks of a formula with few tensors, which limits their
// registers. With more tensors they would spill.
constexpr int kFormulaBlocks = 4;
constexpr int kFormulaFewTensors = 3;
// How many threads, and how many tasks, keep a GPU busy.
constexpr int kFormulaThreads = 262144;
constexpr int kFormulaTasks = 2048;

}  // namespace paddle_ext::gpu::shapes
