"""One rank of a world whose other ranks are pretended.

Device groups have their full size, since the null NCCL waits for nobody. Host groups hold this rank
alone, so it reads its own rows, and saves and loads its own shards.
"""

import torch.distributed as dist

from flame.engine import dataloader
from flame.engine.world import World
from flame.parallel.mesh import Mesh

NCCL_ID_BYTES = 128


class _Store(dist.Store):
    """Has the NCCL id that a group's first rank would have put there."""

    values = {}  # noqa: RUF012

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values.get(key, bytes(NCCL_ID_BYTES))

    def check(self, keys):
        return all(key in self.values for key in keys)

    def wait(self, keys, timeout=None):
        pass

    def clone(self):
        return self


_STORE = _Store()


def pretend_peers(size, rank):
    dist.init_process_group("nccl", rank=rank, world_size=size, store=_STORE)
    new_group, new_mesh = dist.new_group, Mesh.__init__

    def new_group_alone(ranks=None, *args, backend=None, **options):
        if backend == "gloo" and (ranks is None or rank in ranks):
            ranks = [rank]
        return new_group(ranks, *args, backend=backend, **options)

    def new_reading_mesh(mesh, *args):
        new_mesh(mesh, *args)
        mesh.loader_rank = rank

    dist.new_group = dist.distributed_c10d.new_group = new_group_alone
    dist.send_object_list = lambda *args, **options: None
    Mesh.__init__ = new_reading_mesh
    dataloader.merge_states = lambda states: states[0]
    # No rank 0 is there to send its results.
    World.from_first = World.together
