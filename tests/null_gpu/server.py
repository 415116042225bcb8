"""Runs tests' functions on null GPUs, forked from one process that has paid for the imports."""

import contextlib
import os
import subprocess
import sys
import traceback
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

RUN = Path(__file__).with_name("run.sh")
GPUS = 16


@contextlib.contextmanager
def null_gpu_server():
    """Gives a `run_ranks` whose ranks have a CUDA build of torch, whatever this Python has."""
    ours, theirs = Pipe()
    command = ["bash", RUN, "python", "-m", __name__, str(theirs.fileno())]
    variables = {"NULL_GPUS": GPUS, "OMP_NUM_THREADS": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    environment = os.environ | {name: str(value) for name, value in variables.items()}

    def run_ranks(ranks, function, *args):
        ours.send((ranks, function, *args))
        results = ours.recv()
        assert isinstance(results, list), results
        return results

    with subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]) as server:
        theirs.close()
        try:
            yield run_ranks
        finally:
            server.kill()


def _warm_up():
    """Inductor hashes torch's source and traces its patterns at a process's first compilation."""
    import torch
    import torchao.float8  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401
    from torch._inductor.fx_passes import joint_graph, post_grad

    for passes in (joint_graph, post_grad):
        passes.lazy_init()
    torch.compile(torch.sin)(torch.empty(8, device="cuda"))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.cuda.empty_cache()


def _serve(connection):
    from tests.null_gpu.job import on_forked_ranks

    _warm_up()
    while True:
        try:
            connection.send(on_forked_ranks(*connection.recv()))
        except EOFError:
            return
        except Exception:
            connection.send(traceback.format_exc())


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
