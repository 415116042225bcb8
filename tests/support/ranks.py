"""Running a function on several gloo ranks, forked from a server that has imported torch once."""

import contextlib
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

from flame.launch.ports import reserved_port

PRELOAD = [
    "tests.support.no_gpu",
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "pytest",
    "s3fs",
    "tests.support.jobs",
]
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(PRELOAD)
# Importing a transformers model starts CUDA, which does not survive a fork. So the server sees no
# GPU, and a rank that needs one starts afresh.
SPAWN = multiprocessing.get_context("spawn")
_RESERVED_PORTS = contextlib.ExitStack()


def free_port():
    """A port that the system gives to no other program while the tests run."""
    return _RESERVED_PORTS.enter_context(reserved_port())


def is_taken(port):
    with socket.socket() as other, contextlib.suppress(OSError):
        other.bind(("", port))
        return False
    return True


def _rank_main(rank, world, environment, folder, init_group, function, args):
    import torch
    import torch.distributed as dist

    from flame.engine.process import calm_gloo_threads
    from flame.torch_compat import use_one_gloo_worker

    os.environ.clear()
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    # Launched ranks each have random numbers of their own, where forked ones would share them.
    torch.default_generator.manual_seed(1000 + rank)
    calm_gloo_threads()
    try:
        if init_group:
            use_one_gloo_worker()
            dist.init_process_group("gloo", rank=rank, world_size=world)
        result = function(*args)
        Path(folder, f"{rank}.result").write_bytes(pickle.dumps(result))
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        Path(folder, f"{rank}.error").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)


def run_ranks(world, function, *args, init_group=True, on_gpu=False, timeout=900, context=None):
    """Call a module-level `function(*args)` on each rank, and return the results by rank.

    Ranks get torchrun's environment variables. With `init_group`, they also get a default group.
    They see no GPU unless `on_gpu`, so that tests of exact float32 results pass on any machine.
    """
    environment = dict(
        os.environ, WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1"
    )
    context = context or (SPAWN if on_gpu else CONTEXT)
    if not on_gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder, reserved_port() as port:
        environment["MASTER_PORT"] = str(port)
        shared = (world, environment, folder, init_group, function, args)
        ranks = [context.Process(target=_rank_main, args=(rank, *shared)) for rank in range(world)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline and not any(process.exitcode for process in ranks):
            running = [process.sentinel for process in ranks if process.exitcode is None]
            if not running:
                break
            wait(running, timeout=1)
        statuses = [process.exitcode for process in ranks]
        for process in ranks:
            process.kill()
            process.join()
        errors = sorted(Path(folder).glob("*.error"), key=lambda path: path.stat().st_mtime_ns)
        report = "\n".join(f"rank {path.stem}:\n{path.read_text()}" for path in errors[:2])
        assert statuses == [0] * world, f"exit statuses {statuses}\n{report}"
        return [pickle.loads(Path(folder, f"{rank}.result").read_bytes()) for rank in range(world)]
