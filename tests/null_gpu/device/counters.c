/* What the device is asked to do: counters and a trace, which Python reads, and host syncs. */
#include "null.h"
#include <stdarg.h>

_Atomic long null_launches;
/* The launches before this step. To wait for those is no sync: the device has later work. */
long null_earlier_launches;
void (*null_on_sync)(void);
static FILE *trace_file;

void null_trace_to(const char *path) {
  trace_file = fopen(path, "a");
  setlinebuf(trace_file);
}

void trace(const char *format, ...) {
  if (!trace_file) return;
  va_list values;
  va_start(values, format);
  vfprintf(trace_file, format, values);
  va_end(values);
}

void count_launch(void) { null_launches++; }

void wait_for_device(void) {
  if (null_on_sync) null_on_sync();
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(), cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_device(), cudaSuccess; }

/* An event holds the count of launches at its last record. */
cudaError_t cudaEventCreate(cudaEvent_t *event) { return *event = new_handle(), cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  *(long *)event = null_launches;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (*(long *)event > null_earlier_launches) wait_for_device();
  return cudaSuccess;
}

/* So long that an autotuner repeats each kernel only a few times. */
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t, cudaEvent_t) { return *ms = 20, cudaSuccess; }
