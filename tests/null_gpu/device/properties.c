/* The devices: how many there are, what they say of themselves, and their errors. */
#include "null.h"
#include <dlfcn.h>

#define CUDA_13 13000

static __thread int current;
static __thread cudaError_t last_error;

void *new_handle(void) { return calloc(1, sizeof(long)); }

static int installed(void) { return atoi(getenv("NULL_GPUS") ?: "1"); }

cudaError_t cudaGetDeviceCount(int *count) {
  const char *visible = getenv("CUDA_VISIBLE_DEVICES");
  *count = installed();
  if (visible) {
    int listed = *visible != 0;
    for (; *visible; visible++) listed += *visible == ',';
    if (listed < *count) *count = listed;
  }
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

/* torch counts through NVML until CUDA has started, which keeps a fork safe. */
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = installed(), 0; }

cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current = device, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_13, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDA_13, cudaSuccess; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_13, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = (void *)&current, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned *flags, int *is_active) {
  return *flags = 0, *is_active = 1, CUDA_SUCCESS;
}

static const struct cudaDeviceProp H100 = {
    .name = "NVIDIA H100 80GB HBM3 (null)",
    .major = 9,
    .totalGlobalMem = TOTAL_BYTES,
    .memoryBusWidth = 5120,
    .l2CacheSize = 50 << 20,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {0x7fffffff, 65535, 65535},
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
};

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = H100;
  properties->pciBusID = device;
  return cudaSuccess;
}

/* The driver numbers its attributes as the runtime does. */
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ:
      return H100.maxThreadsDim[which - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ:
      return H100.maxGridSize[which - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return H100.regsPerMultiprocessor;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return H100.maxBlocksPerMultiProcessor;
    case cudaDevAttrL2CacheSize: return H100.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return H100.memoryBusWidth;
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrUnifiedAddressing:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
    default: return 0;
  }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int) {
  return *value = attribute(which), cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
  return *value = attribute(which), CUDA_SUCCESS;
}

cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  return last_error = cudaSuccess, error;
}

const char *cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidConfiguration) return "invalid configuration argument";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "null GPU error";
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

CUresult cuGetErrorString(CUresult error, const char **text) {
  return *text = cudaGetErrorString((cudaError_t)error), CUDA_SUCCESS;
}

/* torch looks up the driver's functions by name, through the runtime. */
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result) {
  return cudaGetDriverEntryPointByVersion(name, function, CUDA_13, flags, result);
}

/* NVIDIA's other libraries ask for private tables first, and give up cleanly without them. */
CUresult cuGetExportTable(const void **, const CUuuid *) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *result) {
  return (CUresult)cudaGetDriverEntryPointByVersion(name, function, CUDA_13, flags, (void *)result);
}
