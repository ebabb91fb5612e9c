// What we use of NCCL 2 and of Paddle's hold on it. As in paddle_gpu.h, a user's build needs none
// of their headers, and a test compiles these declarations beside the real ones.
#pragma once

#include <cstddef>

#include "paddle/phi/core/distributed/comm_context.h"

#ifdef PADDLE_WITH_NCCL

#include "paddle/phi/core/distributed/nccl_comm_context.h"

#else

struct ncclComm;
struct CUstream_st;

// NOLINTBEGIN(performance-enum-size): NCCL's are ints
enum ncclResult_t { ncclSuccess = 0 };
enum ncclRedOp_t { ncclSum = 0 };
enum ncclDataType_t { ncclInt8 = 0, ncclInt32 = 2, ncclInt64 = 4, ncclFloat = 7, ncclDouble = 8 };
// NOLINTEND(performance-enum-size)

namespace phi::dynload {
void* GetNCCLDsoHandle();
}

namespace phi::distributed {
class NCCLCommContext : public CommContext {
 public:
  using CommContext::CommContext;
  ncclComm* GetNcclComm();
};
}  // namespace phi::distributed

#endif

static_assert(ncclSuccess == 0 && ncclSum == 0 && ncclInt8 == 0 && ncclInt32 == 2 &&
              ncclInt64 == 4 && ncclFloat == 7 && ncclDouble == 8);

// Never linked: they are looked up in the library that Paddle has loaded.
extern "C" {
const char* ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclCommAbort(ncclComm* comm);
ncclResult_t ncclCommGetAsyncError(ncclComm* comm, ncclResult_t* error);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm* comm, CUstream_st* stream);
ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm* comm, CUstream_st* stream);
ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm* comm, CUstream_st* stream);
ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm* comm, CUstream_st* stream);
ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm* comm,
                      CUstream_st* stream);
ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm* comm,
                      CUstream_st* stream);
}
