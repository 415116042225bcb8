"""The docs' table of architectures. test_fla.py has the rows of fla's own models."""

import pytest

from tests.models.architectures import DESCRIBED, FLA, STOCK
from tests.models.table import COLUMNS, read_table, trains
from tests.models.test_custom import EXAMPLE, FIELDS

TRANSFORMER = {"model_type": "transformer", "hidden_size": 32, "num_heads": 2, "vocab_size": 257}
MODELS = (
    DESCRIBED | STOCK | {"transformer": TRANSFORMER | {"num_hidden_layers": 2}, "relu2": FIELDS}
)


def test_the_table_has_every_architecture_that_is_tested():
    assert [rows.keys() for rows in read_table()] == [FLA.keys(), MODELS.keys()]


@pytest.mark.parametrize(
    "name", [n if n == "gpt2" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]
)
def test_each_cell_is_true(tmp_path, name):
    code = {"experimental__custom_model_path": EXAMPLE if name == "relu2" else None}
    found = {column: trains(tmp_path, MODELS[name], column, **code) for column in COLUMNS}
    assert found == read_table()[1][name]
