"""Memory allocator settings for a process that allocates the same tensors step after step."""

import ctypes
import os
import platform

import torch

from flame.torch_compat import set_gpu_allocator

# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_SETTING = 2**31 - 1


def tune_allocators() -> None:
    """Call before the first CUDA allocation. Settings in the environment are left as they are."""
    if torch.cuda.device_count():
        if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
            # Segments that grow do not fragment, which lets a batch use nearly all the memory.
            set_gpu_allocator("expandable_segments:True")
    elif platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # By default a large tensor's pages go back to the kernel, and are faulted in every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_SETTING)
        libc.mallopt(M_TRIM_THRESHOLD, LARGEST_SETTING)
