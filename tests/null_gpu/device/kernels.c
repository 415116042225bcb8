/* Streams and kernels. A launch is counted, traced by name, and refused if its grid is illegal. */
#include "null.h"

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  return *least = 0, *greatest = -5, cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
  return *stream = new_handle(), cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return *priority = 0, cudaSuccess; }

cudaError_t cudaStreamIsCapturing(cudaStream_t, enum cudaStreamCaptureStatus *status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *, cudaGraph_t *, const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
  return cudaStreamIsCapturing(stream, status);
}

static bool launch(const char *name, unsigned x, unsigned y, unsigned z) {
  count_launch();
  trace("kernel %.200s\n", name ?: "?");
  return x && y && z && y <= 65535 && z <= 65535;
}

/* The runtime: nvcc's code registers each kernel's name under the address of its host function. */
#define SLOTS (1 << 20)
static struct Slot { const void *function; const char *name; } slots[SLOTS];

static struct Slot *slot_of(const void *function) {
  size_t index = ((uintptr_t)function >> 4) % SLOTS;
  while (slots[index].function && slots[index].function != function) index = (index + 1) % SLOTS;
  return &slots[index];
}

void **__cudaRegisterFatBinary(void *) { return new_handle(); }

void __cudaRegisterFunction(void **, const void *function, char *, const char *name) {
  *slot_of(function) = (struct Slot){function, name};
}

int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }

/* What stood between <<< and >>>. */
static __thread dim3 pending_grid, pending_block;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t, void *) {
  return pending_grid = grid, pending_block = block, 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  return *grid = pending_grid, *block = pending_block, *shared = 0, *stream = NULL, 0;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3, void **, size_t, cudaStream_t) {
  bool is_legal = launch(slot_of(function)->name, grid.x, grid.y, grid.z);
  return is_legal ? cudaSuccess : fail(cudaErrorInvalidConfiguration);
}

int __cudaLaunchKernel(const void *function, dim3 grid, dim3 block) {
  return cudaLaunchKernel(function, grid, block, NULL, 0, NULL);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function, void **) {
  return __cudaLaunchKernel(function, config->gridDim, config->blockDim);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *) {
  *found = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *, int, size_t) {
  return *blocks = 2, cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

/* The driver, for Triton and torch's jiterator. A function's handle is its name. */
CUresult cuModuleLoad(CUmodule *module, const char *) { return *module = new_handle(), CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule *module, const void *) { return cuModuleLoad(module, NULL); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *name) {
  return *function = (CUfunction)strdup(name), CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction) {
  *value = 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
  if (which == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = 32;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned, unsigned,
                        unsigned, unsigned, CUstream, void **, void **) {
  return launch((char *)function, x, y, z) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **, void **) {
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, 1, 1, 1, 0,
                        NULL, NULL, NULL);
}
