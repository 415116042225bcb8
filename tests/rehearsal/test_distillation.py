"""A student and its teacher on the null GPU."""

import pytest

from flame.config.loading import load_config
from flame.tools.plan.job import GIB, PlacedJob
from flame.tools.plan.planner import Models
from flame.tools.plan.search import estimate
from flame.tools.plan.speed import Hardware
from tests.rehearsal.support import COMPILED, MODEL, PACKED, TENSOR, job
from tests.support.marks import exhaustive
from tests.support.teachers import save_teacher

pytestmark = pytest.mark.rehearsal

SMALL = MODEL | {"num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(2, {}), exhaustive(2, TENSOR | PACKED | COMPILED | {"distill__temperature": 2})],
)
def test_a_steady_step_has_no_fault(tmp_path, rehearse, ranks, settings):
    save_teacher(tmp_path / "t", SMALL | {"model_type": "qwen3", "vocab_size": 320})
    found = rehearse(job(tmp_path, SMALL, distill__teacher=tmp_path / "t", **settings), ranks)
    assert found.faults() == []
    assert any(line.startswith("Teacher: ") for line in found.log)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ranks", [1, 4])
def test_the_memory_is_as_planned(tmp_path, rehearse, ranks):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 6}
    save_teacher(tmp_path / "t", MODEL | sizes)
    rows = {"training__batch_size": 2, "training__global_batch_size": 2 * ranks}
    argv = job(tmp_path, distill__teacher=tmp_path / "t", **rows)
    peaks = []
    for flags in ([*argv, "--distill.teacher=", f"--job.dump_folder={tmp_path / 'alone'}"], argv):
        shape, _, teacher = Models.of(config := load_config(flags), 1)
        planned = estimate(PlacedJob.of(config, shape, ranks, teacher), Hardware(ranks, 80))
        found = rehearse(flags, stop_at_step=2, pretend=(ranks, 0))
        peaks.append((planned.memory.peak / GIB, found.last["peak_gib"]))
    planned, found = (taught - alone for alone, taught in zip(*peaks, strict=True))
    print(peaks)
    assert planned == pytest.approx(found, rel=0.2)
