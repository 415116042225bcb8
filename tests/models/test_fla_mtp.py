"""Multi-token prediction in one of fla's models, whose kernels take packed rows as one."""

import pytest

from tests.models.architectures import FLA
from tests.models.fla_ranks import MARKS, PACKED, assert_same_step, step_on
from tests.support.jobs import tiny_job

pytestmark = [*MARKS, pytest.mark.exhaustive]


def test_a_split_model_has_the_gradients_of_its_own_forward(tmp_path):
    argv = tiny_job(tmp_path, FLA["gla"], mtp__layers=1, **PACKED)
    alone = step_on(1, argv)
    assert all(gradient.any() for gradient in alone.gradients.values())
    assert "mtp_layers.0.block.attn.q_proj.weight" in alone.gradients
    assert_same_step(step_on(2, [*argv, "--parallelism.tensor_parallel_degree=2"]), alone)
