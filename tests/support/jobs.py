"""Tiny jobs, and traces of what the trainer did with them."""

import json
import logging
from contextlib import closing
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file

from flame.config.loading import load_config
from flame.dtensors import gather
from flame.engine.build import build_task, build_trainer
from flame.engine.run import run_job
from flame.engine.world import World
from flame.errors import FlameError
from tests.support.ranks import run_ranks

# The vocabulary is the bytes tokenizer's 257 ids, which no degree divides.
TINY = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 64,
    # Wide enough that attention is far from uniform, so that a wrong mask shows.
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": 256,
    "tie_word_embeddings": False,
}
MODELS = {
    "llama": TINY,
    "llama-biased-tied": TINY
    | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "pad_token_id": 101},
    "mistral-window": TINY | {"model_type": "mistral", "sliding_window": 6},
    "qwen2-mixed-windows": TINY
    | {
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 2,
    },
    "qwen3-tied": TINY | {"model_type": "qwen3", "tie_word_embeddings": True},
}
WORDS = "the quick brown fox jumps over a lazy dog and then sleeps under every tree".split()  # noqa: SIM905


def tiny_job(folder, model="llama", **settings):
    """Flags for a job in `folder`. `training__steps=3` is `--training.steps 3`."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.json").write_text(
        json.dumps(MODELS[model] if isinstance(model, str) else model)
    )
    texts = (" ".join(WORDS[(i * 7 + j * j) % 15] for j in range(1 + i % 9)) for i in range(400))
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    defaults = {
        "job__dump_folder": folder / "run",
        "model__config": folder / "model.json",
        "model__tokenizer_path": "bytes",
        "training__dataset": folder / "text.jsonl",
        "training__seq_len": 48,
        "training__global_batch_size": 12,
        "training__batch_size": 12,
        "training__steps": 10,
        "optimizer__lr": 1e-3,
        "lr_scheduler__warmup_steps": 2,
        "metrics__log_freq": 1,
    }
    return flags(**defaults | settings)


def flags(**settings):
    return [f"--{key.replace('__', '.')}={v}" for key, v in settings.items() if v is not None]


@dataclass
class Trace:
    weights: dict = field(default_factory=dict)  # before step 1
    gradients: dict = field(default_factory=dict)  # of step 1, before clipping
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    hashes: list = field(default_factory=list)
    scalars: list = field(default_factory=list)


def make_trainer(argv):
    config = load_config(argv)
    return build_trainer(config, World(config.comm), build_task(config))


def trace_rank(argv):
    trainer = make_trainer(argv)
    trace = Trace({name: gather(t).cpu().clone() for name, t in trainer.model.tensors().items()})
    update = trainer.optimizer.step

    def note_gradients_and_update(*args):
        if not trace.gradients:
            named = trainer.model.parameters.items()
            trace.gradients = {
                n: gather(p.grad).cpu().clone() for n, p in named if p.grad is not None
            }
        update(*args)

    trainer.optimizer.step = note_gradients_and_update
    with closing(trainer.dataloader):
        for report in trainer.steps(trainer.config.training.steps):
            trace.losses.append(report.loss.item())
            trace.norms.append(report.grad_norm.item())
            trace.hashes.append(report.data_hash)
            trace.scalars.append({name: float(value) for name, value in report.scalars.items()})
    return trace


def trace_job(argv, ranks=1):
    """The whole model's trace. Ranks that hold the same thing must agree to the bit."""
    first, *others = run_ranks(ranks, trace_rank, argv, init_group=False)
    for other in others:
        assert (other.losses, other.norms, other.hashes) == (
            first.losses,
            first.norms,
            first.hashes,
        )
        for whole, part in ((first.weights, other.weights), (first.gradients, other.gradients)):
            for name, tensor in part.items():
                assert torch.equal(whole.setdefault(name, tensor), tensor), name
    return first


def _run_rank(argv, stop_after_polls):
    polls = iter(range(10**9))
    try:
        return run_job(load_config(argv), lambda: next(polls) >= stop_after_polls)
    except FlameError as error:
        return error


def run_tiny(argv, ranks=1, stop_after_polls=10**9, on_gpu=False):
    """The exit status, or the error, that every rank ended with."""
    results = run_ranks(ranks, _run_rank, argv, stop_after_polls, init_group=False, on_gpu=on_gpu)
    assert len({repr(result) for result in results}) == 1, results
    return results[0]


def capture_log(name):
    """In a forked rank, where caplog does not reach: the list that the logger's lines join."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger(name).addHandler(handler)
    logging.getLogger(name).setLevel(logging.INFO)
    return lines


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def exported_weights(run):
    return {name: t for file in run.glob("*.safetensors") for name, t in load_file(file).items()}


def curve(run):
    """What must not depend on where a run was stopped."""
    keys = ("step", "loss", "grad_norm", "lr", "tokens", "data_hash")
    return [{key: line[key] for key in keys} for line in read_metrics(run)]


def assert_same_curve(run, reference):
    """As it must be on any layout."""
    for found, expected in zip(curve(run), curve(reference), strict=True):
        assert found.pop("loss") == pytest.approx(expected.pop("loss"), abs=1e-4)
        assert found.pop("grad_norm") == pytest.approx(expected.pop("grad_norm"), rel=1e-4)
        assert found == expected


def _logged_rank(argv):
    lines = capture_log("flame")
    return _run_rank(argv, 10**9), "\n".join(lines)


def run_logged(argv):
    """The exit status or the error, and the log."""
    return run_ranks(1, _logged_rank, argv, init_group=False)[0]


def assert_skips_batches(argv, folder):
    """A job of 4 steps passes over batches 2 and 3 when told to, also right after a resume."""
    assert run_tiny([*argv, f"--job.dump_folder={folder / 'all'}"]) == 0
    argv = [*argv, *flags(job__dump_folder=folder / "some", training__skip_batches="2-3")]
    for more in (["--training.stop_at_step=1"], []):
        assert run_tiny([*argv, "--training.steps=2", *more]) == 0
    whole, some = ([line["data_hash"] for line in curve(folder / n)] for n in ("all", "some"))
    assert some == whole[::3]
