"""A rehearsal that could not fail would prove nothing."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from flame.parallel.sharded import ShardedModel
from tests.rehearsal.support import TRACED, job

pytestmark = pytest.mark.rehearsal


def plant(fault):
    compute = ShardedModel.compute_gradients

    def faulty(model, *args):
        fault()
        return compute(model, *args)

    ShardedModel.compute_gradients = faulty


def read_a_value():
    torch.ones(1, device="cuda").item()


def copy_from_pageable_memory():
    torch.ones(1).cuda()


def reduce_on_one_rank():
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(1, device="cuda"))


def reduce_unequal_sizes():
    dist.all_reduce(torch.ones(1 + dist.get_rank(), device="cuda"))


def send_to_nobody():
    if dist.get_rank() == 0:
        dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1, device="cuda"), 1)])


def forget_graphs():
    torch._dynamo.reset_code_caches()


def break_the_graph():
    from transformers.models.llama.modeling_llama import LlamaMLP

    LlamaMLP.forward = torch.compiler.disable(LlamaMLP.forward)


@pytest.mark.parametrize(
    ("fault", "ranks", "settings", "seen_as"),
    [
        (read_a_value, 1, {}, f"a host sync at {__file__}"),
        (copy_from_pageable_memory, 1, {}, f"a host sync at {__file__}"),
        (reduce_on_one_rank, 2, {}, "the collectives of a group of 2 differ"),
        (reduce_unequal_sizes, 2, {}, "the collectives of a group of 2 differ"),
        (send_to_nobody, 2, {}, "0 sends 3 messages"),
        (forget_graphs, 1, TRACED, "a recompile in step"),
        (break_the_graph, 1, TRACED, "a graph break"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_seen(tmp_path, rehearse, fault, ranks, settings, seen_as):
    faults = rehearse(job(tmp_path, **settings), ranks, before=partial(plant, fault)).faults()
    assert faults[0].startswith(seen_as)
