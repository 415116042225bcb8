"""Distillation to and from fla's models, which join a microbatch's rows before ranks cut them."""

import pytest
from transformers import AutoModelForCausalLM

from tests.models.architectures import FLA
from tests.models.checks import library_model
from tests.models.fla_ranks import MARKS, PACKED, on_a_rank, step_on
from tests.support.jobs import tiny_job
from tests.support.reference import assert_gradients_match
from tests.support.teachers import SMALL, plain_distillation, save_teacher

pytestmark = [*MARKS, pytest.mark.exhaustive]
GATED, KDA = (
    FLA[name] | {"num_hidden_layers": 1, "initializer_range": 0.2}
    for name in ("gated_deltanet", "kda")
)


def _save(folder, fields):
    save_teacher(folder, fields)


def _plain(argv, weights, folder):
    teacher = AutoModelForCausalLM.from_pretrained(folder)
    return plain_distillation(library_model(argv, weights), teacher, argv)[2]


@pytest.mark.parametrize(
    ("student", "teacher"),
    [(SMALL, GATED), (SMALL, KDA), (GATED, SMALL)],
    ids=lambda fields: fields["model_type"],
)
def test_gradients_equal_plain_distillations_under_context_parallelism(tmp_path, student, teacher):
    """On so few tokens and without gradients, fla's layers choose their recurrent kernels."""
    on_a_rank(_save, folder := tmp_path / "teacher", teacher)
    settings = {"distill__teacher": folder, "parallelism__context_parallel_degree": 2}
    argv = tiny_job(tmp_path, student, **PACKED, **settings, training__batch_size=2)
    found = step_on(2, argv)
    assert_gradients_match(found.gradients, on_a_rank(_plain, argv, found.weights, folder), 1e-4)
