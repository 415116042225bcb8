"""Validation against plain transformers on rows that are packed here, with none of flame's code."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from flame.errors import UserError
from tests.support.jobs import TINY, exported_weights, read_metrics, run_tiny, tiny_job
from tests.support.reference import stock_loss, stock_model

SEQ_LEN, EOS = 48, 256
# Seven rows and four rows, the last of each not full: no number of replicas here divides them.
TEXTS = {
    "a.jsonl": [f"{'the lazy fox ' * (1 + i % 3)}naïve {i}" for i in range(9)],
    "b.jsonl": [f"中文 jumps over {i * 7919}" for i in range(7)],
}


def job(folder, sources=("a.jsonl",), **settings):
    folder.mkdir(exist_ok=True)
    for name, texts in TEXTS.items():
        (folder / name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    defaults = {
        "validation__dataset": ",".join(str(folder / name) for name in sources),
        "validation__interval": 2,
        "training__steps": 3,
    }
    return tiny_job(folder, **defaults | settings)


def validations(run):
    return [line for line in read_metrics(run) if "val_loss" in line]


def sequences(texts, varlen=False, rows=None):
    """What the model must treat as separate: rows, or under varlen each row's documents."""
    ids = [id_ for text in texts for id_ in [*text.encode(), EOS]][: rows and rows * SEQ_LEN]
    found = [[]]
    for place, id_ in enumerate(ids, 1):
        found[-1].append(id_)
        if place % SEQ_LEN == 0 or (varlen and id_ == EOS):
            found.append([])
    return [torch.tensor(sequence) for sequence in found if sequence]


@torch.no_grad()
def expected_loss(run, documents, fields=TINY):
    return stock_loss(stock_model(fields, exported_weights(run)).eval(), documents).item()


def test_the_loss_is_that_of_plain_transformers_by_source_and_pooled(tmp_path):
    assert run_tiny(job(tmp_path, TEXTS, training__z_loss=0.1)) == 0
    first, last = validations(tmp_path / "run")
    assert (first["step"], last["step"], last["tokens"]) == (2, 3, 3 * 12 * SEQ_LEN)
    pooled = expected_loss(tmp_path / "run", [s for t in TEXTS.values() for s in sequences(t)])
    assert last["val_loss"] == pytest.approx(pooled, abs=1e-5)
    assert last["val_tokens"] == sum(len(s) - 1 for t in TEXTS.values() for s in sequences(t))
    assert last["val_perplexity"] == pytest.approx(math.exp(pooled), rel=1e-5)
    for name, texts in TEXTS.items():
        score = last["val_sources"][str(tmp_path / name)]
        loss = expected_loss(tmp_path / "run", sequences(texts))
        size = len("".join(texts).encode())
        assert score["loss"] == pytest.approx(loss, abs=1e-5)
        bits = loss / math.log(2) * (size + len(texts)) / size
        assert score["bits_per_byte"] == pytest.approx(bits, abs=1e-5)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


PIPELINE = {"parallelism__pipeline_parallel_degree": 2}
LAYOUTS = {
    "three shards": (3, {"training__batch_size": 2}),
    "pipeline": (2, PIPELINE | {"training__batch_size": 4, "training__varlen": True}),
    "interleaved and sharded": (
        4,
        PIPELINE | {"parallelism__pipeline_parallel_schedule": "Interleaved1F1B"},
    ),
    "zero bubble and sharded": (
        4,
        PIPELINE | {"parallelism__pipeline_parallel_schedule": "InterleavedZeroBubble"},
    ),
    "gpipe and tensor": (
        4,
        PIPELINE
        | {
            "parallelism__pipeline_parallel_schedule": "GPipe",
            "parallelism__tensor_parallel_degree": 2,
        },
    ),
    "context and replicas": (
        4,
        {
            "parallelism__context_parallel_degree": 2,
            "parallelism__data_parallel_replicate_degree": 2,
            "training__varlen": True,
            "activation_checkpoint__mode": "full",
        },
    ),
    "compiled": (1, {"training__compile": True, "training__compile_backend": "aot_eager"}),
}


@pytest.mark.parametrize("layout", [*list(LAYOUTS)[:2], *map(slow, list(LAYOUTS)[2:])])
def test_a_layout_gives_that_loss_and_trains_as_if_it_had_not_validated(tmp_path, layout):
    ranks, settings = LAYOUTS[layout]
    assert run_tiny(job(tmp_path / "on", **settings), ranks) == 0
    documents = sequences(TEXTS["a.jsonl"], varlen="training__varlen" in settings)
    expected = expected_loss(tmp_path / "on/run", documents)
    assert validations(tmp_path / "on/run")[-1]["val_loss"] == pytest.approx(expected, abs=1e-5)

    assert run_tiny(job(tmp_path / "off", sources=(), **settings), ranks) == 0
    assert_trained_alike(tmp_path / "on/run", tmp_path / "off/run")


def assert_trained_alike(run, other):
    curves = [
        [(m["loss"], m["grad_norm"], m["data_hash"]) for m in read_metrics(each) if "loss" in m]
        for each in (run, other)
    ]
    assert curves[0] == curves[1]
    torch.testing.assert_close(exported_weights(run), exported_weights(other), rtol=0, atol=0)


def test_dropout_is_off_for_validation_alone_and_a_replica_may_get_no_row(tmp_path):
    fields = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 257}
    fields |= {"resid_pdrop": 0.3, "initializer_range": 0.2}
    settings = {"model": fields, "training__global_batch_size": 2, "training__batch_size": 1}
    shares = {"validation__steps": 2, "validation__data_probs": "3,1"}
    assert run_tiny(job(tmp_path / "on", TEXTS, **settings, **shares), 2) == 0
    documents = sequences(TEXTS["a.jsonl"], rows=3) + sequences(TEXTS["b.jsonl"], rows=1)
    expected = expected_loss(tmp_path / "on/run", documents, fields)
    assert validations(tmp_path / "on/run")[-1]["val_loss"] == pytest.approx(expected, abs=1e-5)
    assert run_tiny(job(tmp_path / "off", sources=(), **settings), 2) == 0
    assert_trained_alike(tmp_path / "on/run", tmp_path / "off/run")


@pytest.mark.slow
def test_a_router_loss_is_logged_and_is_no_part_of_the_validation_loss(tmp_path):
    fields = TINY | {"model_type": "mixtral", "num_local_experts": 4, "router_aux_loss_coef": 0.5}
    assert run_tiny(job(tmp_path, model=fields), 2) == 0
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_router_logits=False)
    expected = stock_loss(model, sequences(TEXTS["a.jsonl"])).item()
    assert validations(tmp_path / "run")[-1]["val_loss"] == pytest.approx(expected, abs=1e-5)
    assert read_metrics(tmp_path / "run")[0]["router_loss"] > 0


@pytest.mark.slow
def test_float8_with_precomputed_scales_trains_as_if_it_had_not_validated(tmp_path):
    switches = "emulate enable_fsdp_float8_all_gather precompute_float8_dynamic_scale_for_fsdp"
    settings = {f"float8__{name}": True for name in switches.split()}
    for name, sources in {"on": TEXTS, "off": ()}.items():
        assert (
            run_tiny(job(tmp_path / name, sources, model__converters="float8", **settings), 2) == 0
        )
    assert_trained_alike(tmp_path / "on/run", tmp_path / "off/run")


def test_every_validation_has_the_same_rows_and_a_stop_adds_none(tmp_path):
    argv = job(tmp_path, optimizer__lr=0, training__steps=5, training__batch_size=3)
    assert run_tiny([*argv, "--training.stop_at_step=3"]) == 0
    assert run_tiny(argv) == 0
    lines = validations(tmp_path / "run")
    assert [line["step"] for line in lines] == [2, 4, 5]
    assert len({line["val_loss"] for line in lines}) == 1


def test_a_fault_in_the_rows_stops_all_ranks_before_step_1_and_names_the_key(tmp_path):
    error = run_tiny(job(tmp_path, validation__text_field="body"), 2)
    assert isinstance(error, UserError)
    assert "validation.text_field" in str(error)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()
