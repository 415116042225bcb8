"""Checkpoints under the real engine."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from flame.checkpoint.folder import complete_steps
from flame.export.from_hf import import_model
from tests.checkpoint.support import assert_same, flip_byte, names_in
from tests.export.support import load_strictly, stock_model, tensors_on_disk
from tests.support.jobs import read_metrics, run_tiny, tiny_job

# Written by format 1 and never regenerated: step 2 of job.toml, and the metrics of all 4 steps.
# `store` has step 3 as an object store holds it, with that step's line of metrics.
VERSION_1 = Path(__file__).parent / "version_1"


def curve(run):
    return [(m["step"], m["loss"], m["grad_norm"], m["data_hash"]) for m in read_metrics(run)]


@pytest.mark.parametrize(("folder", "ranks"), [("checkpoint", 2), ("file://store", 1)])
def test_a_version_1_checkpoint_resumes(tmp_path, monkeypatch, folder, ranks):
    monkeypatch.chdir(shutil.copytree(VERSION_1, tmp_path / "fixture"))
    flags = ["--job.config_file=job.toml", "--training.mixed_precision_param=float32"]
    assert run_tiny([*flags, f"--checkpoint.folder={folder}"], ranks) == 0
    expected = json.loads(Path("expected.json").read_text())[2:]
    found = curve(Path("run"))
    assert [(step, digest) for step, _, _, digest in found] == [(e[0], e[3]) for e in expected]
    assert [line[1:3] for line in found] == [pytest.approx(e[1:3], rel=1e-4) for e in expected]


def test_damage_and_a_rewind_in_async_mode_end_equal_to_an_unbroken_run(tmp_path):
    unbroken, run = tmp_path / "unbroken" / "run", tmp_path / "run"
    assert run_tiny(tiny_job(unbroken.parent, training__steps=6), ranks=2) == 0

    def start(**settings):
        settings |= {"checkpoint__async_mode": "async", "checkpoint__interval": 1}
        return run_tiny(tiny_job(tmp_path, training__steps=6, **settings), ranks=2)

    assert start(training__stop_at_step=5) == 0
    assert start(checkpoint__load_step=2, training__stop_at_step=4) == 0
    assert complete_steps(run / "checkpoint") == [1, 2, 3, 4]
    flip_byte(run / "checkpoint" / "step-4" / "__3_0.distcp")
    assert start(checkpoint__keep_latest_k=1) == 0
    assert names_in(run / "checkpoint") == ["damaged", "step-6", "superseded"]
    assert curve(run) == curve(unbroken)
    assert_same(tensors_on_disk(run), tensors_on_disk(unbroken))


@pytest.mark.parametrize("kind", ["llama", "tied"])
def test_an_imported_model_trains_with_a_larger_tokenizer(tmp_path, kind):
    source, run = stock_model(kind, vocab_size=200).bfloat16(), tmp_path / "run"
    source.save_pretrained(tmp_path / "source")
    import_model(str(tmp_path / "source"), run / "checkpoint" / "step-0")
    settings = {"model__config": tmp_path / "source", "optimizer__lr": 0, "training__steps": 1}
    assert run_tiny(tiny_job(tmp_path, **settings), ranks=2) == 0
    exported, expected = load_strictly(run), source.float().state_dict()
    assert exported.config.vocab_size == 257
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        expected[name] = torch.cat([expected[name], expected[name].mean(0).expand(57, -1)])
    assert_same(exported.state_dict(), expected)
