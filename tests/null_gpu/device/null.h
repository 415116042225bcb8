/* Preloaded, these files stand in for the CUDA runtime, the driver, cuBLAS, NCCL and NVML.
 * build.py adds a function that returns success for each name that is not written out here. */
#pragma once
#define _GNU_SOURCE
/* cuBLAS and NCCL include the headers of these types, which need headers that no wheel brings. */
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What an H100 80GB HBM3 reports. */
#define TOTAL_BYTES (81559ULL << 20)

void trace(const char *format, ...) __attribute__((format(printf, 1, 2)));
void count_launch(void);
void wait_for_device(void);
cudaError_t fail(cudaError_t error);
void *new_handle(void);
