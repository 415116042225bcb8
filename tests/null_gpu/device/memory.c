/* Device memory is address space that cannot be read, and a copy from it gives zeros.
 * With NULL_GPU_MEMORY it is real, and copies carry values, for Triton's interpreter. */
#include "null.h"
#include <sys/mman.h>

#define ARENA_BYTES (1ULL << 44)
#define PAGE_BYTES (1ULL << 21)

/* One range of addresses for each kind of memory, so that a pointer tells its kind. */
typedef struct {
  char *start;
  _Atomic size_t taken;
  size_t *sizes; /* of the block that begins at each page */
} Arena;

static Arena on_device, pinned;
static bool has_values;
static _Atomic size_t used;

static void *map(size_t bytes, int access) {
  void *start = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) perror("null GPU: mmap"), exit(1);
  return start;
}

static void open_arena(Arena *arena, int access) {
  uintptr_t start = (uintptr_t)map(ARENA_BYTES + PAGE_BYTES, access);
  arena->start = (char *)((start / PAGE_BYTES + 1) * PAGE_BYTES);
  arena->sizes = map(ARENA_BYTES / PAGE_BYTES * sizeof(size_t), PROT_READ | PROT_WRITE);
}

__attribute__((constructor)) static void open_arenas(void) {
  has_values = getenv("NULL_GPU_MEMORY");
  open_arena(&on_device, has_values ? PROT_READ | PROT_WRITE : PROT_NONE);
  open_arena(&pinned, PROT_READ | PROT_WRITE);
}

static bool holds(const Arena *arena, const void *pointer) {
  return (uintptr_t)pointer - (uintptr_t)arena->start < ARENA_BYTES;
}

static void *take(Arena *arena, size_t bytes) {
  size_t padded = (bytes / PAGE_BYTES + 1) * PAGE_BYTES, offset = (arena->taken += padded) - padded;
  if (offset + padded > ARENA_BYTES) fputs("null GPU: out of addresses\n", stderr), abort();
  arena->sizes[offset / PAGE_BYTES] = bytes;
  return arena->start + offset;
}

static size_t give_back(Arena *arena, char *block) {
  size_t bytes = block ? arena->sizes[(block - arena->start) / PAGE_BYTES] : 0;
  madvise(block, bytes, MADV_DONTNEED);
  return bytes;
}

cudaError_t cudaMalloc(void **block, size_t bytes) {
  if (used + bytes > TOTAL_BYTES) return fail(cudaErrorMemoryAllocation);
  used += bytes;
  return *block = take(&on_device, bytes), cudaSuccess;
}

cudaError_t cudaFree(void *block) {
  if (block) wait_for_device();
  return used -= give_back(&on_device, block), cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  return *available = TOTAL_BYTES - used, *total = TOTAL_BYTES, cudaSuccess;
}

cudaError_t cudaHostAlloc(void **block, size_t bytes, unsigned) {
  return *block = take(&pinned, bytes), cudaSuccess;
}

cudaError_t cudaFreeHost(void *block) { return give_back(&pinned, block), cudaSuccess; }

/* Expandable segments reserve addresses and pages apart. A page's handle is its size. */
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return *start = (CUdeviceptr)take(&on_device, bytes), CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *page, size_t bytes, const CUmemAllocationProp *,
                     unsigned long long) {
  if (used + bytes > TOTAL_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  return used += bytes, *page = bytes, CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) { return used -= page, CUDA_SUCCESS; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  *found = (struct cudaPointerAttributes){.devicePointer = (void *)pointer};
  if (holds(&on_device, pointer)) found->type = cudaMemoryTypeDevice;
  if (holds(&pinned, pointer)) found->type = cudaMemoryTypeHost;
  return cudaGetDevice(&found->device);
}

/* Triton asks for each argument's device pointer, and so refuses a CPU tensor. */
CUresult cuPointerGetAttribute(void *found, CUpointer_attribute, CUdeviceptr pointer) {
  if (!holds(&on_device, (void *)pointer) && !holds(&pinned, (void *)pointer))
    return CUDA_ERROR_INVALID_VALUE;
  return *(CUdeviceptr *)found = pointer, CUDA_SUCCESS;
}

static const char *kind(const void *pointer) {
  return holds(&on_device, pointer) ? "device" : holds(&pinned, pointer) ? "pinned" : "host";
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind,
                            cudaStream_t) {
  if (has_values || !(holds(&on_device, to) || holds(&on_device, from)))
    memmove(to, from, bytes);
  else if (!holds(&on_device, to))
    memset(to, 0, bytes);
  count_launch();
  trace("copy %s %s %zu\n", kind(from), kind(to), bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind direction) {
  wait_for_device();
  return cudaMemcpyAsync(to, from, bytes, direction, NULL);
}
