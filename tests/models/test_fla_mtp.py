"""Multi-token prediction in one of fla's models, whose kernels take packed rows as one."""

import pytest
import torch

from flame.config.loading import load_config
from flame.engine.build import build_task
from tests.models.architectures import FLA
from tests.models.fla_ranks import MARKS, PACKED, assert_same_step, on_a_rank, step_on
from tests.support.jobs import tiny_job

pytestmark = [*MARKS, pytest.mark.exhaustive]


def test_a_split_model_has_the_gradients_of_its_own_forward(tmp_path):
    argv = tiny_job(tmp_path, FLA["gla"], mtp__layers=1, **PACKED)
    alone = step_on(1, argv)
    assert all(gradient.any() for gradient in alone.gradients.values())
    assert "mtp_layers.0.block.attn.q_proj.weight" in alone.gradients
    assert_same_step(step_on(2, [*argv, "--parallelism.tensor_parallel_degree=2"]), alone)


def flops_of(*jobs):
    rows = {"input_ids": torch.zeros(1, 48)}
    return [build_task(load_config(argv)).model.flops(rows) for argv in jobs]


def test_a_hybrids_extra_layer_costs_as_much_as_one_more_with_attention(tmp_path):
    fields = FLA["hybrid"]
    deeper = fields | {"num_hidden_layers": 3, "attn": fields["attn"] | {"layers": [1, 2]}}
    jobs = tiny_job(tmp_path / "a", fields, mtp__layers=1), tiny_job(tmp_path / "b", deeper)
    found, expected = on_a_rank(flops_of, *jobs)
    width = fields["hidden_size"]
    assert found == pytest.approx(expected + 48 * 6 * width * (2 * width + 257))
