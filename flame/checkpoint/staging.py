"""Host copies of a rank's shards, so that training can go on while they are written."""

import torch

from flame.checkpoint.writing import Shards


class Stager:
    """Keeps its buffers between saves: fresh memory costs more to touch than to copy into."""

    def __init__(self, pinned: bool) -> None:
        self._pinned = pinned
        self._copied: torch.cuda.Event | None = None
        self.shards: Shards = {}

    def stage(self, shards: Shards) -> None:
        for key, shard in shards.items():
            if key not in self.shards or not _alike(self.shards[key], shard):
                pin = self._pinned and shard.is_cuda
                self.shards[key] = torch.empty(shard.shape, dtype=shard.dtype, pin_memory=pin)
            # The copies queue on the training stream, ahead of the next update of the weights.
            self.shards[key].copy_(shard, non_blocking=self._pinned)
        if self._pinned and any(shard.is_cuda for shard in shards.values()):
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> None:
        """Call before reading `shards`: copies into pinned memory may still be under way."""
        if self._copied is not None:
            self._copied.synchronize()


def _alike(buffer: torch.Tensor, shard: torch.Tensor) -> bool:
    return buffer.shape == shard.shape and buffer.dtype == shard.dtype
