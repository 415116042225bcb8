/* NCCL. Nothing is sent, and each call is traced, so that the ranks' calls can be compared. */
#include "null.h"
#include <nccl.h>
#include <sys/random.h>

struct ncclComm {
  uint64_t id; /* the same on each of its ranks */
  int ranks, rank;
};

ncclResult_t ncclGetVersion(int *version) { return *version = NCCL_VERSION_CODE, ncclSuccess; }
const char *ncclGetErrorString(ncclResult_t) { return "null NCCL error"; }
const char *ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  return getentropy(id, sizeof *id) ? ncclSystemError : ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t *error) { return *error = ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *n) { return *n = comm->ranks, ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *n) { return *n = comm->rank, ncclSuccess; }

static ncclResult_t call(ncclComm_t comm, const char *name, size_t count, int type, int detail) {
  count_launch();
  trace("nccl %lx %d %d %s %zu %d %d\n", comm->id, comm->rank, comm->ranks, name, count, type, detail);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank) {
  *comm = malloc(sizeof **comm);
  **comm = (struct ncclComm){.ranks = ranks, .rank = rank};
  memcpy(&(*comm)->id, &id, sizeof(uint64_t));
  return call(*comm, "init", 0, 0, 0);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

/* torch's way for a group of more than 128 ranks. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int ranks, int rank, int, ncclUniqueId *ids,
                                      ncclConfig_t *) {
  return ncclCommInitRank(comm, ranks, *ids, rank);
}

/* The detail is the reduction, the root or the peer. */
#define REDUCTION(name)                                                                           \
  ncclResult_t nccl##name(const void *, void *, size_t count, ncclDataType_t type, ncclRedOp_t op, \
                          ncclComm_t comm, cudaStream_t) {                                        \
    return call(comm, #name, count, type, op);                                                    \
  }
#define EXCHANGE(name)                                                                            \
  ncclResult_t nccl##name(const void *, void *, size_t count, ncclDataType_t type,                \
                          ncclComm_t comm, cudaStream_t) {                                        \
    return call(comm, #name, count, type, 0);                                                     \
  }
#define ONE_WAY(name, Buffer)                                                                     \
  ncclResult_t nccl##name(Buffer *, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, \
                          cudaStream_t) {                                                         \
    return call(comm, #name, count, type, peer);                                                  \
  }

REDUCTION(AllReduce)
REDUCTION(ReduceScatter)
EXCHANGE(AllGather)
EXCHANGE(AlltoAll)
ONE_WAY(Bcast, void)
ONE_WAY(Send, const void)
ONE_WAY(Recv, void)

ncclResult_t ncclBroadcast(const void *, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return ncclBcast(to, count, type, root, comm, stream);
}

ncclResult_t ncclReduce(const void *, void *, size_t count, ncclDataType_t type, ncclRedOp_t,
                        int root, ncclComm_t comm, cudaStream_t) {
  return call(comm, "Reduce", count, type, root);
}
