// What we use of NCCL 2. A user's build needs no header of NCCL's, and a test compiles these
// declarations after the real ones.
#pragma once

#include <array>
#include <cstddef>

#ifndef NCCL_H_

struct ncclComm;
struct CUstream_st;

// NOLINTBEGIN(performance-enum-size): NCCL's are ints
enum ncclResult_t : int { ncclSuccess = 0, ncclInProgress = 7 };
enum ncclRedOp_t { ncclSum = 0 };
enum ncclDataType_t { ncclInt8 = 0, ncclInt32 = 2, ncclInt64 = 4, ncclFloat = 7, ncclDouble = 8 };
// NOLINTEND(performance-enum-size)

struct ncclUniqueId {
  std::array<char, 128> internal;
};

// As of 2.17. Other versions go by `size` and `version`.
struct ncclConfig_t {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
  int cgaClusterSize;
  int minCTAs;
  int maxCTAs;
  const char* netName;
};

#endif

static_assert(ncclSuccess == 0 && ncclInProgress == 7 && ncclSum == 0 && ncclInt8 == 0 &&
              ncclInt32 == 2 && ncclInt64 == 4 && ncclFloat == 7 && ncclDouble == 8);
static_assert(sizeof(ncclUniqueId) == 128 && offsetof(ncclConfig_t, blocking) == 16 &&
              offsetof(ncclConfig_t, netName) == 32);

// Never linked: they are looked up in a library that is already loaded.
extern "C" {
ncclResult_t ncclGetVersion(int* version);
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);
ncclResult_t ncclCommInitRankConfig(ncclComm** comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);
const char* ncclGetErrorString(ncclResult_t result);
ncclResult_t ncclCommAbort(ncclComm* comm);
ncclResult_t ncclCommCount(ncclComm* comm, int* count);
ncclResult_t ncclCommGetAsyncError(ncclComm* comm, ncclResult_t* error);
ncclResult_t ncclGroupStart();
ncclResult_t ncclGroupEnd();
ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm* comm, CUstream_st* stream);
ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm* comm, CUstream_st* stream);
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
