"""A lone CPU process slices large microbatches, and trains as it would without."""

import pytest
import torch

from flame.config.loading import load_config
from flame.engine.run import run_job
from flame.parallel import slices
from flame.parallel.slices import Slicer
from tests.support.jobs import (
    MODELS,
    read_metrics,
    run_tiny,
    tiny_job,
    trace_job,
    trace_rank,
)
from tests.support.ranks import run_ranks
from tests.support.reference import (
    assert_same_training,
    stock_model,
    stock_trace,
)

FIGURES = ("loss", "grad_norm", "val_loss")


def watching_slices(work, argv):
    """In a rank, with limits so low that the tiny job is sliced. Gives the slices' shapes too."""
    slices.FEWEST_TOKENS, slices.SMALL_ACTIVATIONS = 64, 0
    shapes, cut = [], Slicer.__call__

    def noted(self, batch):
        parts = cut(self, batch)
        shapes.extend(tuple(part["input_ids"].shape) for part in parts)
        return parts

    Slicer.__call__ = noted
    return work(argv), shapes


def sliced(work, argv, ranks=1):
    return run_ranks(ranks, watching_slices, work, argv, init_group=False)[0]


@pytest.mark.parametrize("varlen", [False, True])
@pytest.mark.parametrize("model", ["llama-biased-tied", "qwen2-mixed-windows"])
def test_slices_train_as_the_stock_model_does(tmp_path, model, varlen):
    argv = tiny_job(tmp_path, model, training__varlen=varlen, training__steps=3)
    trace, shapes = sliced(trace_rank, argv)
    assert len(shapes) >= 3 * 3
    assert_same_training(trace, stock_trace(stock_model(MODELS[model], trace.weights), argv))


@pytest.mark.parametrize(
    "settings",
    [{"lora__rank": 4}, {"optimizer__name": "Muon"}, {"optimizer__implementation": "foreach"}],
    ids=["lora", "muon", "foreach"],
)
def test_held_gradients_change_no_update(tmp_path, settings):
    argv = tiny_job(tmp_path, training__steps=4, training__max_norm=0.1, **settings)
    trace, shapes = sliced(trace_rank, argv)
    assert len(shapes) >= 2 * 4
    assert_same_training(trace, trace_job(argv))


def test_nothing_is_sliced_on_several_ranks(tmp_path):
    assert sliced(trace_rank, tiny_job(tmp_path, training__steps=1), 2)[1] == []


@pytest.mark.parametrize(("rows", "size"), [(4, 4), (12, 2), (9, 3), (7, 7)])
def test_plain_rows_make_equal_slices(rows, size):
    parts = Slicer(2048)({"input_ids": torch.zeros(rows, 512)})
    assert [len(part["input_ids"]) for part in parts] == [size] * (rows // size)


def run_to_the_end(argv):
    return run_job(load_config(argv), lambda: False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"activation_checkpoint__mode": "full", "lora__rank": 4},
        {
            "activation_checkpoint__mode": "selective",
            "activation_checkpoint__selective_ac_option": "op",
        },
    ],
    ids=["full-lora", "op"],
)
def test_compiled_packed_slices_with_recomputation_and_validation(tmp_path, settings):
    def job(name, **more):
        keys = {"training__varlen": True, "training__steps": 3, "validation__interval": 2}
        held_out = {"validation__dataset": tmp_path / name / "text.jsonl", "validation__steps": 1}
        return tiny_job(tmp_path / name, "mistral-window", **keys | held_out | settings | more)

    traced = {"training__compile": True, "training__compile_backend": "aot_eager"}
    assert run_tiny(job("plain")) == 0
    status, shapes = sliced(run_to_the_end, job("sliced", **traced))
    assert status == 0 and len(shapes) > 3
    found, expected = (
        [
            line[key]
            for line in read_metrics(tmp_path / name / "run")
            for key in FIGURES
            if key in line
        ]
        for name in ("sliced", "plain")
    )
    assert len(expected) > 6
    assert found == pytest.approx(expected, rel=1e-4)
