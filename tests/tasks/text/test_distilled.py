"""Distillation on each axis, against `kl_div` over two stock models in one process."""

import pytest

from tests.data.formats.test_decoder_masks import padded_record, write_records
from tests.models.architectures import DERIVED, MIXTURES, STOCK
from tests.parallel.test_layouts import (
    COMPILED,
    FULL_RECOMPUTE,
    PACKED,
    PER_OP,
    TRACED,
    mesh,
    rows,
)
from tests.support.jobs import tiny_job, trace_job
from tests.support.marks import tiers
from tests.support.reference import assert_gradients_match, stock_model
from tests.support.teachers import SMALL, TEACHER, plain_distillation, save_teacher

TIED = SMALL | {"tie_word_embeddings": True}
# Its head has a bias, and it has dropout, which must be off.
PHI = DERIVED["olmo2"] | {"model_type": "phi", "resid_pdrop": 0.3, "attention_dropout": 0.3}
WARM = {"distill__temperature": 2.0, "distill__weight": 0.7}
UNPACKED = {"training__varlen": None, "training__context_len": None}
UNBALANCED = {"moe__balance": "none"}
EXPERTS = {"parallelism__expert_parallel_degree": 2} | UNBALANCED
WHOLE_HEAD = {"training__disable_loss_parallel": True}


def padded(fields, ids):
    return fields | {"vocab_size": ids}


QUICK = {
    "alone, accumulated": (SMALL, TEACHER, mesh() | rows(4)),
    "shards, a padded student": (padded(TIED, 320), TEACHER, mesh(shard=2) | rows(3) | WARM),
}
SLOW = {
    "tensor, a padded teacher": (SMALL, padded(TEACHER, 384), mesh(tensor=2) | WARM),
    "context, by two methods": (
        SMALL,
        TEACHER | {"num_key_value_heads": 1},
        mesh(context=2, method="alltoall"),
    ),
    "a cap and a scale": (STOCK["gemma2"], STOCK["granite"], mesh() | WARM),
}
EXHAUSTIVE = {
    "unpacked, the teacher alone": (TIED, TIED, mesh() | UNPACKED | {"distill__weight": 1}),
    "replicas x shards": (SMALL, TIED, mesh(2, 2) | rows(1)),
    "never resharded": (
        SMALL,
        TIED,
        mesh(shard=2) | {"training__fsdp_reshard_after_forward": "never"},
    ),
    "cpu offload": (SMALL, TEACHER, mesh(shard=2) | {"training__enable_cpu_offload": True}),
    "tensor, whole heads": (padded(SMALL, 300), TIED, mesh(tensor=2) | WHOLE_HEAD),
    "tensor, a shard of padding": (padded(TIED, 600), TIED, mesh(tensor=2) | WARM),
    "allgather": (SMALL, TEACHER, mesh(context=2) | FULL_RECOMPUTE),
    "shards x ulysses x tensor": (TIED, TEACHER, mesh(1, 2, 2, 2, method="ulysses") | rows(3)),
    "compiled": (SMALL, padded(SMALL, 300), mesh() | COMPILED | WARM),
    "compiled x tensor, per-op": (TIED, TIED, mesh(tensor=2) | TRACED | PER_OP),
    "a scale and a cap": (STOCK["granite"], STOCK["gemma2"], mesh(shard=2)),
    "a head with a bias, tensor": (SMALL, padded(PHI, 300), mesh(tensor=2)),
    "derived, tensor x context": (DERIVED["cohere"], DERIVED["gemma2"], mesh(context=2, tensor=2)),
    "gpt2": (STOCK["gpt2"], STOCK["gpt2"] | {"attn_pdrop": 0.3}, mesh(shard=2)),
    "eager, derived": (SMALL, DERIVED["gemma2"], mesh() | {"model__attention": "eager"}),
    "experts x tensor, a derived teacher": (
        MIXTURES["qwen3_moe"],
        DERIVED["olmo2"],
        mesh(shard=2, tensor=2) | EXPERTS,
    ),
    "a hybrid teacher": (SMALL, STOCK["qwen3_next"], mesh()),
    "a recurrent teacher": (SMALL, STOCK["mamba2"], mesh(shard=2) | UNPACKED),
    "a mixture as the teacher": (SMALL, MIXTURES["deepseek_v3"], mesh(shard=2, tensor=2)),
    "a mixture as the student": (MIXTURES["qwen3_moe"], TEACHER, mesh(shard=2) | EXPERTS),
    "two mixtures": (MIXTURES["mixtral"], MIXTURES["gpt_oss"], mesh(shard=2) | EXPERTS),
}


@pytest.mark.parametrize(("student", "teacher", "settings"), tiers(QUICK, SLOW, EXHAUSTIVE))
def test_gradients_equal_plain_distillations(tmp_path, student, teacher, settings):
    """Rows are packed, and prompts carry no loss."""
    settings = PACKED | settings | {"distill__teacher": tmp_path / "teacher", "training__steps": 2}
    ranks, taught = settings.pop("ranks"), save_teacher(tmp_path / "teacher", teacher)
    data = write_records(tmp_path / "a.jsonl", list(map(padded_record, range(200))))
    argv = tiny_job(tmp_path, student, training__dataset=data, **settings)
    found = trace_job(argv, ranks)
    loss, divergence, gradients = plain_distillation(
        stock_model(student, found.weights), taught, argv
    )
    assert_gradients_match(found.gradients, gradients)
    assert found.losses[0] == pytest.approx(loss, abs=1e-5)
    assert found.scalars[0]["teacher_kl"] == pytest.approx(divergence, rel=1e-5, abs=1e-6)
