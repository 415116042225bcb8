"""The table in docs/models.md, and a way to try one of its cells."""

import re
from pathlib import Path

from flame.config.loading import load_config
from flame.engine.preflight import preflight
from flame.errors import UserError
from tests.models.checks import first_step
from tests.support.jobs import tiny_job
from tests.support.ranks import run_ranks

# Each column's ranks, its settings, and what its refusal names.
COLUMNS = {
    "FSDP": (2, {}, "data_parallel"),
    "TP": (2, {"parallelism__tensor_parallel_degree": 2}, "tensor_parallel_degree"),
    "CP": (2, {"parallelism__context_parallel_degree": 2}, "context_parallel_degree"),
    "PP": (2, {"parallelism__pipeline_parallel_degree": 2}, "pipeline_parallel_degree"),
    "varlen": (1, {"training__varlen": True}, "training.varlen"),
    "float8": (1, {"model__converters": "float8", "float8__emulate": True}, "Float8"),
}


def read_table():
    """Each architecture's cells: first those of fla's own models, then all others."""
    text = (Path(__file__).parents[2] / "docs/models.md").read_text()
    head, _, *rows = re.search(r"^\| Architecture.*?\n\n", text, re.S | re.M)[0].strip().split("\n")
    assert head.strip("| ").split(" | ")[2:] == list(COLUMNS)
    fla, others = {}, {}
    for row in rows:
        names, origin, *cells = row.strip("| ").split(" | ")
        answers = {c: {"yes": True, "no": False}[a] for c, a in zip(COLUMNS, cells, strict=True)}
        (fla if origin == "fla" else others).update(
            dict.fromkeys(re.findall("`(.*?)`", names), answers)
        )
    return fla, others


def _attempt(step, argv):
    try:
        return step(argv)[0].norms[0]
    except UserError as error:
        return error


def trains(folder, fields, column, step=first_step, **settings):
    """Whether a step gives gradients. If not, the job must be refused for this column."""
    count, own_settings, named = COLUMNS[column]
    rows = {"training__global_batch_size": 2, "training__seq_len": 8}
    argv = tiny_job(folder, fields, **rows | own_settings | settings)
    try:
        preflight(load_config(argv), count)
        result = run_ranks(count, _attempt, step, argv, init_group=False)[0]
    except UserError as error:
        result = error
    if isinstance(result, UserError):
        assert named in str(result)
        return False
    assert 0 < result < 1e4
    return True
