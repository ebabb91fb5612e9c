// Back-to-back in-place float32 sums, with no Python between them.
#include "runtime/distributed/process_group.h"

extern "C" void ours(float* values, int64_t size, int calls) {
  paddle_ext::Communicator* group = paddle_ext::GroupCommunicator(0);
  for (int i = 0; i < calls; ++i) {
    group->AllReduce({values, size, paddle_ext::Element::kFloat32}, paddle_ext::Reduction::kSum);
  }
}

// The floor: a rank must read and write its whole buffer once. `zero` hides that nothing changes.
extern "C" void one_pass(float* values, int64_t size, int calls, float zero) {
  for (int i = 0; i < calls; ++i) {
    for (int64_t at = 0; at < size; ++at) values[at] += zero;
    asm volatile("" : : : "memory");  // keeps the passes apart
  }
}

#ifdef WITH_MPI
#include <mpi.h>

extern "C" void start_mpi() { MPI_Init(nullptr, nullptr); }
extern "C" void stop_mpi() { MPI_Finalize(); }

extern "C" void open_mpi(float* values, int64_t size, int calls) {
  for (int i = 0; i < calls; ++i) {
    MPI_Allreduce(MPI_IN_PLACE, values, static_cast<int>(size), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }
}
#endif
