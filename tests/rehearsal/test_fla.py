"""fla's real Triton kernels, compiled for an H100."""

import pytest

from tests.models.architectures import FLA
from tests.rehearsal.support import PACKED, PIPELINE, TRACED, job
from tests.support.marks import exhaustive

pytestmark = pytest.mark.rehearsal


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        exhaustive(2, PIPELINE),
        exhaustive(1, TRACED | {"activation_checkpoint__mode": "full"}),
    ],
    ids=["alone", "pipeline", "compiled, recomputed"],
)
def test_packed_rows_need_no_host_sync(tmp_path, rehearse, ranks, settings):
    model = FLA["delta_net"] | {"attn_mode": "chunk"}
    faults = rehearse(job(tmp_path, model, **PACKED, **settings), ranks).faults()
    # fla keeps its kernels out of compiled graphs.
    assert [fault for fault in faults if "torch.compiler.disable" not in fault] == []


@pytest.mark.exhaustive
def test_a_gated_delta_rule_is_refused_on_hopper_with_the_oldest_triton(tmp_path, rehearse):
    with pytest.raises(AssertionError, match=r"UserError: .* with Triton 3\.6\.0.* Install torch"):
        rehearse(job(tmp_path, FLA["gated_deltanet"]))
