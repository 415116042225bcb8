"""The docs' table of architectures. test_fla.py has the rows of fla's own models."""

import pytest

from flame.config.loading import load_config
from flame.tools.verify.rank import verify_job
from tests.models.architectures import DESCRIBED, FLA, STOCK
from tests.models.table import COLUMNS, read_table, trains
from tests.models.test_custom import EXAMPLE, FIELDS
from tests.support.jobs import tiny_job
from tests.support.marks import in_ci
from tests.support.ranks import run_ranks

TRANSFORMER = {"model_type": "transformer", "hidden_size": 32, "num_heads": 2, "vocab_size": 257}
MODELS = (
    DESCRIBED | STOCK | {"transformer": TRANSFORMER | {"num_hidden_layers": 2}, "relu2": FIELDS}
)


def test_the_table_has_every_architecture_that_is_tested():
    assert [rows.keys() for rows in read_table()] == [FLA.keys(), MODELS.keys()]


@pytest.mark.parametrize("name", in_ci(MODELS, "gpt2", "llama", "mixtral"))
def test_each_cell_is_true(tmp_path, name):
    code = {"experimental__custom_model_path": EXAMPLE if name == "relu2" else None}
    found = {column: trains(tmp_path, MODELS[name], column, **code) for column in COLUMNS}
    assert found == read_table()[1][name]


def _verdict(argv):
    return [check.name for check in verify_job(load_config(argv)) if not check.passed]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", {"training__varlen": True}),
        ("gemma2", {"training__z_loss": 0.01}),
        ("llama", {"lora__rank": 2, "parallelism__tensor_parallel_degree": 2}),
        (
            "relu2",
            {
                "experimental__custom_model_path": EXAMPLE,
                "parallelism__pipeline_parallel_degree": 2,
            },
        ),
    ],
)
def test_flame_verify_passes(tmp_path, name, settings):
    argv = tiny_job(tmp_path, MODELS[name], **settings)
    assert run_ranks(2, _verdict, argv, init_group=False)[0] == []
