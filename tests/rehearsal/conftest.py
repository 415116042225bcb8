import pytest

from tests.null_gpu.server import null_gpu_server
from tests.null_gpu.traces import nccl_faults
from tests.rehearsal.support import Rehearsal, on_a_rank


@pytest.fixture(scope="session")
def null_gpu():
    with null_gpu_server() as run_ranks:
        yield run_ranks


@pytest.fixture
def rehearse(null_gpu, tmp_path):
    """One start of a job, on real ranks or as one rank among `pretend` (size, rank)."""

    def rehearse(argv, ranks=1, *, stop_at_step=3, pretend=(), before=None):
        traces = [tmp_path / f"trace-{rank}" for rank in range(ranks)]
        for trace in traces:
            trace.write_text("")
        results = null_gpu(ranks, on_a_rank, argv, traces, before, stop_at_step, *pretend)
        steps, logs = zip(*results, strict=True)
        return Rehearsal(steps, logs[0], traces, [] if pretend else nccl_faults(traces))

    return rehearse
