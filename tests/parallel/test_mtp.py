"""Multi-token prediction on each axis, against the paper's formula in one process."""

import pytest
import torch

from tests.parallel.test_experts import experts
from tests.parallel.test_layouts import (
    COMPILED,
    FULL_RECOMPUTE,
    OFFLOAD,
    PACKED,
    PER_OP,
    RESHARD,
    TRACED,
    mesh,
    rows,
)
from tests.support.jobs import tiny_job, trace_job
from tests.support.marks import tiers
from tests.support.mtp import TYPES, reference_losses, with_extra_layers
from tests.support.reference import assert_gradients_match

WEIGHT = 0.7
TWO = {"mtp__layers": 2}
LAYOUTS = tiers(
    quick={
        "alone": ("llama", mesh() | TWO | rows(4)),
        "tensor and pipeline": ("qwen3-tied", mesh(tensor=2, pipeline=2) | PACKED),
    },
    slow={
        "context and pipeline": ("llama", mesh(context=2, pipeline=2) | TWO | PACKED),
        "experts": ("deepseek_v3", experts(2, shard=2) | PACKED | rows(2) | FULL_RECOMPUTE),
    },
    exhaustive={
        "resharded": ("llama-biased-tied", mesh(shard=3) | RESHARD | TWO | rows(2)),
        "hsdp, offloaded": ("mistral-window", mesh(2, 2) | RESHARD | OFFLOAD | PACKED),
        "ulysses": ("qwen2-mixed-windows", mesh(context=2, method="ulysses") | PACKED),
        "tensor, traced": ("llama", mesh(shard=2, tensor=2) | TWO | TRACED | PER_OP),
        "whole vocabulary": ("llama", mesh(tensor=2) | {"parallelism__disable_loss_parallel": 1}),
        "inductor": ("llama", mesh() | COMPILED),
        "interleaved": ("llama", mesh(shard=2, pipeline=2, schedule="Interleaved1F1B") | PACKED),
        "no weight": ("llama", mesh(shard=2, pipeline=2) | {"mtp__weight": 0.0}),
        "own forward": ("glm4_moe", mesh() | TWO | PACKED),
        "own forward, tensor": ("glm4_moe", experts(2, tensor=2) | TWO | PACKED),
        "own forward, context": ("deepseek_v3", experts(2, context=2)),
        "own forward, all": ("deepseek_v3", experts(2, context=2, tensor=2, pipeline=2) | PACKED),
        "soft cap": ("gemma2", mesh(tensor=2) | PACKED),
        "hybrid": ("qwen3_next", mesh(context=2) | PACKED),
        "another part's block": ("mellum", mesh(context=2, pipeline=2) | PACKED),
        "shared norm": ("ernie4_5_moe", mesh(tensor=2, pipeline=2)),
    },
)


@pytest.mark.parametrize(("name", "settings"), LAYOUTS)
def test_gradients_are_those_of_the_papers_loss(tmp_path, name, settings):
    settings = {"mtp__layers": 1, "mtp__weight": WEIGHT, "training__steps": 1} | settings
    ranks = settings.pop("ranks")
    argv = tiny_job(tmp_path, TYPES[name], **settings)
    found = trace_job(argv, ranks)

    model = with_extra_layers(TYPES[name], found.weights, settings["mtp__layers"])
    loss, extra = reference_losses(model, argv)
    (loss + settings["mtp__weight"] * extra).backward()
    assert found.losses[0] == pytest.approx(loss.item(), abs=1e-5)
    gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
    assert_gradients_match(found.gradients, gradients)


def test_initial_weights_go_by_the_seed_alone_and_leave_the_models_as_they_are(tmp_path):
    def weights(ranks=1, **settings):
        return trace_job(tiny_job(tmp_path, training__steps=1, **settings), ranks).weights

    plain, alone = weights(), weights(**TWO)
    split = weights(2, parallelism__pipeline_parallel_degree=2, **TWO)
    assert split.keys() == alone.keys() > plain.keys()
    assert all(torch.equal(alone[name], value) for name, value in [*split.items(), *plain.items()])
    homes = ("model.layers.3", "mtp_layers.0.block", "mtp_layers.1.block")
    drawn = [alone[f"{home}.mlp.up_proj.weight"] for home in homes]
    assert len({value.sum().item() for value in drawn}) == 3
    assert [value.std().item() for value in drawn] == pytest.approx([0.08] * 3, rel=0.05)
