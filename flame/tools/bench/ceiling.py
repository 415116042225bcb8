"""The fastest matmul that a device can be made to do."""

import time
from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import linear

SIZES = (256, 512, 1024, 2048, 4096, 8192)
# A size is timed in bursts of this length. One that needs longer for one product is the last.
BURST_SECONDS = 0.05
BURSTS = 3


def matmul_ceiling(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of the best burst, over square sizes and the libraries at hand."""
    best = 0.0
    for size in SIZES:
        seconds = min(_best_seconds(product, device) for product in _products(size, device, dtype))
        best = max(best, 2 * size**3 / seconds)
        if seconds > BURST_SECONDS:
            break
    return best


def _products(size: int, device: torch.device, dtype: torch.dtype) -> Iterator[Callable]:
    left, right, result = torch.randn(3, size, size, device=device, dtype=dtype)
    yield lambda: torch.mm(left, right.T, out=result)
    if device.type == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
        # oneDNN beats the BLAS behind torch.mm on some processors.
        operands = left.to_mkldnn(), right.to_mkldnn()
        yield lambda: linear(*operands)


def _best_seconds(product: Callable, device: torch.device) -> float:
    def burst(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            product()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / count

    burst(1)  # The first call picks a kernel.
    count = max(1, round(BURST_SECONDS / burst(1)))
    return min(burst(count) for _ in range(BURSTS))
