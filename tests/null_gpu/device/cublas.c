/* cuBLAS. Leading dimensions are traced, since only aligned ones get its fast kernels. */
#include "null.h"
#include <cublasLt.h>

/* A handle holds its math mode. */
cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) { return *handle = new_handle(), 0; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { return *handle = new_handle(), 0; }
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  return *(long *)handle = mode, 0;
}

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

static cublasStatus_t matmul(const char *precision, int lda, int ldb, int ldc) {
  count_launch();
  trace("matmul %s %d %d %d\n", precision, lda, ldb, ldc);
  return 0;
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t, cublasOperation_t, int, int,
                              int, const float *, const float *, int lda, const float *, int ldb,
                              const float *, float *, int ldc) {
  return matmul(*(long *)handle == CUBLAS_TF32_TENSOR_OP_MATH ? "tf32" : "float32", lda, ldb, ldc);
}

cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                            const void *, const void *, cudaDataType, int lda, const void *,
                            cudaDataType, int ldb, const void *, void *, cudaDataType, int ldc,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return matmul("half", lda, ldb, ldc);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
  return *results = (cublasLtMatmulHeuristicResult_t){0}, *found = 1, 0;
}

/* Aliases, since the headers' long lists of arguments are of no use here. */
static int other_matmul(void) { return count_launch(), trace("matmul other\n"), 0; }
#define OTHER(name) int null_##name(void) __asm__(#name) __attribute__((alias("other_matmul")))
OTHER(cublasLtMatmul);
OTHER(cublasGemmStridedBatchedEx);
OTHER(cublasSgemmStridedBatched);
