"""The docs' table of transformers' types. test_fla.py has that of fla's."""

import re

import pytest

from flame.config.loading import load_config
from flame.tools.verify.rank import verify_job
from tests.models.architectures import DERIVED, DESCRIBED, MIXTURES, STOCK
from tests.models.sweep import TYPES, answers, cells_of
from tests.models.table import transformers_table
from tests.models.test_custom import EXAMPLE, FIELDS
from tests.support.jobs import run_logged, tiny_job
from tests.support.marks import in_ci
from tests.support.ranks import run_ranks

MODELS = DESCRIBED | STOCK | DERIVED | {"relu2": FIELDS}


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(TYPES, "llama", "gpt2", "mamba2", "lfm2"))
def test_each_type_matches_or_is_refused_as_the_table_says(tmp_path, name):
    cells = cells_of(tmp_path, name)
    assert (cells and answers(cells)) == transformers_table().get(name), (
        f"Rewrite its row with `python -m tests.models.sweep {name}`."
    )


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("gpt2", "no linear layer in the blocks can use it"),
        ("mixtral", "Float8 is not used in the experts: .* Hopper"),
        ("phi3", "Float8 is used in the blocks' linear layers"),
    ],
)
def test_float8_says_what_it_covers(tmp_path, name, named):
    float8 = {"model__converters": "float8", "float8__emulate": True}
    result, log = run_logged(tiny_job(tmp_path, MODELS[name], training__steps=1, **float8))
    assert re.search(named, log if result == 0 else str(result))


def _verdict(argv):
    return [check.name for check in verify_job(load_config(argv)) if not check.passed]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        (STOCK["mixtral"], {"training__varlen": True}),
        (
            MIXTURES["deepseek_v3"] | {"first_k_dense_replace": 2},
            {"parallelism__expert_parallel_degree": 2},
        ),
        (STOCK["gemma2"], {"training__z_loss": 0.01, "parallelism__context_parallel_degree": 2}),
        (DESCRIBED["llama"], {"lora__rank": 2, "parallelism__tensor_parallel_degree": 2}),
        (
            FIELDS,
            {
                "experimental__custom_model_path": EXAMPLE,
                "parallelism__pipeline_parallel_degree": 2,
            },
        ),
    ],
    ids=["mixtral", "experts", "gemma2", "llama", "relu2"],
)
def test_flame_verify_passes(tmp_path, fields, settings):
    argv = tiny_job(tmp_path, fields, **settings)
    assert run_ranks(2, _verdict, argv, init_group=False)[0] == []
