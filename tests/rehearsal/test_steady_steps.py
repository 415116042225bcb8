"""Each feature's CUDA path: it runs, its ranks agree, and a steady step never stalls the device."""

import pytest

from flame.engine.stepper import Stepper
from tests.rehearsal.support import (
    COMPILED,
    CONTEXT,
    FLOAT8,
    MODEL,
    PACKED,
    PER_OP,
    PIPELINE,
    TENSOR,
    TRACED,
    job,
)
from tests.support.marks import tiers

pytestmark = pytest.mark.rehearsal

REPLICAS = {"parallelism__data_parallel_replicate_degree": 2, "training__batch_size": 1}
ULYSSES = CONTEXT | {"parallelism__context_parallel_rotate_method": "ulysses"}
TIED = {"model__overrides__tie_word_embeddings": True}
FULL_RECOMPUTE = {"activation_checkpoint__mode": "full"}
GATHERED = FLOAT8 | {
    "float8__enable_fsdp_float8_all_gather": True,
    "float8__precompute_float8_dynamic_scale_for_fsdp": True,
}


def schedule(name):
    return PIPELINE | {"parallelism__pipeline_parallel_schedule": name}


def recipe(name):
    return FLOAT8 | {"float8__recipe_name": name}


IN_CI = {
    "alone": (1, {}),
    "float32": (1, {"training__mixed_precision_param": "float32"}),
    "flash": (1, {"model__attention": "flash"}),
    "flash, packed, compiled": (1, {"model__attention": "flash"} | PACKED | TRACED),
    "muon, spikes": (2, {"optimizer__name": "Muon", "training__skip_spike_factor": 3}),
    "deterministic": (1, {"training__deterministic": True}),
    "lora, with new tokens": (2, {"lora__rank": 8, "model__special_tokens": "<|a|>"}),
    "shards": (2, {}),
    "hsdp with accumulation": (4, REPLICAS),
    "tensor": (2, TENSOR),
    "allgather, packed": (2, CONTEXT | PACKED),
    "ulysses": (2, ULYSSES),
    "1F1B, tied": (2, PIPELINE | TIED),
    "GPipe": (2, schedule("GPipe")),
    "interleaved": (2, schedule("Interleaved1F1B")),
    "2x2x2x2": (
        16,
        TENSOR | ULYSSES | PIPELINE | TIED | {"model__overrides__num_key_value_heads": 4},
    ),
    "recomputed": (1, FULL_RECOMPUTE),
    "compiled, packed": (1, COMPILED | PACKED),
    "compiled x tensor, per-op": (2, TRACED | TENSOR | PER_OP),
    "float8, gathered": (2, GATHERED),
    "float8, rowwise": (1, recipe("rowwise")),
    "float8, rowwise_with_gw_hp": (1, recipe("rowwise_with_gw_hp")),
}
EXHAUSTIVE = {
    "tuned flex": (1, COMPILED | PACKED | {"model__attention": "flex-tuned"}),
    "flash, packed, per-op": (1, {"model__attention": "flash"} | PACKED | COMPILED | PER_OP),
    "flash, packed x pipeline": (2, {"model__attention": "flash"} | PACKED | PIPELINE),
    "compiled, packed, per-op": (1, COMPILED | PACKED | PER_OP),
    "compiled, activation offload": (1, COMPILED | {"activation_offload__mode": "full"}),
    "compiled x tensor, packed": (2, COMPILED | TENSOR | PACKED),
    "compiled x allgather": (2, COMPILED | CONTEXT),
    "compiled x ulysses": (2, COMPILED | ULYSSES),
    "compiled x pipeline": (2, COMPILED | PIPELINE),
    "asynchronous tensor": (
        2,
        COMPILED | TENSOR | {"parallelism__enable_async_tensor_parallel": True},
    ),
    "compiled float8 x tensor": (4, COMPILED | GATHERED | TENSOR),
    "compiled rowwise": (1, COMPILED | recipe("rowwise")),
    "compiled rowwise_with_gw_hp": (1, COMPILED | recipe("rowwise_with_gw_hp")),
}


@pytest.mark.parametrize(
    ("ranks", "settings"),
    tiers(IN_CI, {}, EXHAUSTIVE),
)
def test_a_steady_step_has_no_fault(tmp_path, rehearse, ranks, settings):
    found = rehearse(job(tmp_path, **settings), ranks)
    assert found.faults() == []
    assert any("H100" in line for line in found.log)
    assert found.last["graphs"] or "training__compile" not in settings


@pytest.mark.parametrize("ranks", [1, 8])
def test_muon_launches_little_more_than_adamw(tmp_path, rehearse, ranks):
    """Its launches go by the shapes of the matrices, and hardly by how many there are."""

    def launches(name):
        deep = MODEL | {"num_hidden_layers": 12}
        sizes = {"training__global_batch_size": 4 * ranks}
        argv = job(tmp_path / name, deep, optimizer__name=name, **sizes)
        found = rehearse(argv, stop_at_step=2, pretend=(ranks, 0))
        assert found.faults() == []
        return found.last["launches"]

    adamw = launches("AdamW")
    assert adamw < launches("Muon") < 1.3 * adamw


def suspect_step_two():
    limits = iter([(1.0, 1.0), (-1.0, -1.0)])
    Stepper._limits = lambda _: next(limits, (1.0, 1.0))


def test_a_replay_comes_one_step_late_and_the_steps_after_it_are_steady(tmp_path, rehearse):
    argv = job(tmp_path, **REPLICAS)
    found = rehearse(argv, 2, stop_at_step=5, before=suspect_step_two)
    _, held, replaying, *later = found.steps[0]
    assert not found.nccl_faults and replaying["launches"] > 2.5 * held["launches"]
    assert [bool(step["host_syncs"]) for step in (held, replaying, *later)] == [0, 1, 0, 0]
    assert later[-1]["launches"] == held["launches"]


def test_the_last_rank_of_a_pipeline_is_rehearsed_without_rank_0(tmp_path, rehearse):
    split = {"parallelism__pipeline_parallel_degree": 2, "training__global_batch_size": 16}
    found = rehearse(job(tmp_path, MODEL, **split), stop_at_step=2, pretend=(4, 3))
    assert found.faults() == [] and found.last["launches"] > 0
