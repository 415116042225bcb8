"""fla's real Triton kernels, compiled for an H100."""

import pytest

from tests.models.architectures import FLA
from tests.rehearsal.support import PACKED, PIPELINE, job

pytestmark = pytest.mark.rehearsal


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [(1, {}), pytest.param(2, PIPELINE, marks=pytest.mark.exhaustive)],
    ids=["alone", "pipeline"],
)
def test_with_packed_rows_only_flas_own_chunk_index_syncs(tmp_path, rehearse, ranks, settings):
    found = rehearse(job(tmp_path, FLA["gla"], **PACKED, **settings), ranks)
    assert [fault for fault in found.faults() if "fla/ops/utils/index.py" not in fault] == []


@pytest.mark.exhaustive
def test_a_gated_delta_rule_is_refused_on_hopper_with_the_oldest_triton(tmp_path, rehearse):
    with pytest.raises(AssertionError, match=r"UserError: .* with Triton 3\.6\.0.* Install torch"):
        rehearse(job(tmp_path, FLA["gated_deltanet"]))
