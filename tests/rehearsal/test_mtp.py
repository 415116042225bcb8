"""Multi-token prediction on the null GPU."""

import pytest

from tests.rehearsal.support import FLOAT8, MODEL, PACKED, PIPELINE, TRACED, job
from tests.rehearsal.test_derived import MIXTURE
from tests.support.marks import exhaustive

pytestmark = pytest.mark.rehearsal

SMALL = MODEL | {"num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("model", "ranks", "settings"),
    [
        (SMALL, 1, PACKED | {"mtp__layers": 2}),
        exhaustive(SMALL, 4, PIPELINE | FLOAT8 | TRACED),
        exhaustive(MIXTURE | {"model_type": "qwen3_moe"}, 2, {}),
    ],
)
def test_a_steady_step_never_waits(tmp_path, rehearse, model, ranks, settings):
    found = rehearse(job(tmp_path, model, **{"mtp__layers": 1} | settings), ranks)
    assert found.faults() == []
    assert any("multi-token prediction" in line for line in found.log)
