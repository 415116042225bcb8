"""A run or a stage whose length is given in FLOPs."""

import math

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from flame.cli import plan, train
from flame.config.loading import load_config
from flame.engine.plan import plan_run
from flame.engine.preflight import preflight
from flame.errors import UserError
from tests.support.jobs import TINY, curve, read_metrics, run_tiny, tiny_job


def per_token(length):
    """TINY's: 6 for each weight of a matrix, and 12 x the width for each pair that attends."""
    weights = 4 * 64 * (64 + 2 * 32 + 64 + 3 * 96) + 257 * 64
    return 6 * weights + 4 * 12 * 64 * (length + 1) / 2


STEP = 12 * 48 * per_token(48)


def job(folder, flops, model="llama", **settings):
    return tiny_job(folder, model, training__steps=None, training__flops=flops, **settings)


def steps_of(argv, ranks=1):
    return [each.stage.end for each in plan_run(load_config(argv), ranks).jobs]


def test_the_run_ends_at_the_first_step_that_reaches_its_flops_and_resumes_alike(tmp_path):
    argv = job(tmp_path, 4.2 * STEP)
    assert run_tiny(argv) == 0
    spent = [line["flops"] for line in read_metrics(tmp_path / "run")]
    assert spent[-2] < 4.2 * STEP < spent[-1] == pytest.approx(5 * STEP, rel=1e-3)
    again = [*argv, f"--job.dump_folder={tmp_path / 'again'}"]
    assert run_tiny([*again, "--training.stop_at_step=2"]) == 0
    assert preflight(load_config(again), 1, with_flops=False).jobs[0].training.steps == 5
    assert run_tiny(again) == 0
    assert curve(tmp_path / "again") == curve(tmp_path / "run")


def test_it_stays_the_target_when_a_resume_changes_the_rows(tmp_path):
    argv = job(tmp_path, 40 * STEP)
    assert run_tiny([*argv, "--training.stop_at_step=20"]) == 0
    argv += ["--training.seq_len=8"]
    expected = [20 + math.ceil(20 * STEP / (12 * 8 * per_token(8)))]
    assert steps_of(argv) == expected
    assert run_tiny([*argv, "--training.stop_at_step=22"]) == 0
    assert steps_of(argv) == expected


def test_stages_layouts_and_documents(tmp_path):
    (tmp_path / "stages.toml").write_text(
        f"[[stages]]\nname = 'a'\nflops = {100 * STEP}\n[[stages]]\nname = 'b'\nsteps = 3\n"
        f"[[stages]]\nname = 'c'\nflops = {100 * STEP}\ntraining.seq_len = 64\n"
    )
    argv = job(tmp_path, None, job__config_file=tmp_path / "stages.toml")
    ends = [100, 103, 103 + math.ceil(100 * STEP / (12 * 64 * per_token(64)))]
    assert steps_of(argv) == steps_of([*argv, "--parallelism.tensor_parallel_degree=2"], 4) == ends
    argv = job(tmp_path, 100 * STEP, training__varlen=True, training__context_len=8)
    assert steps_of(argv) == [math.ceil(100 * per_token(48) / per_token(8))]


def test_a_dry_run_tells_the_steps_and_the_tokens(tmp_path, caplog):
    caplog.set_level("INFO")
    assert train.main([*job(tmp_path, 100 * STEP), "--job.dry_run"]) == 0
    assert "In all: 100 steps, 57,600 tokens." in caplog.messages


def test_flame_plan_needs_only_the_model(tmp_path, capsys):
    argv = job(tmp_path, 100 * STEP, training__dataset=None, model__tokenizer_path=None)
    assert plan.main([*argv, "--gpus=2", "--memory=80"]) == 0
    assert "100 steps, each of 12 rows" in capsys.readouterr().out


def test_a_teacher_and_further_heads_count(tmp_path):
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY)).save_pretrained(tmp_path / "t")
    assert steps_of(job(tmp_path, 100 * STEP, distill__teacher=tmp_path / "t")) == [75]
    argv = job(tmp_path, 3 * STEP, mtp__layers=1)
    assert run_tiny(argv) == 0
    spent = [line["flops"] for line in read_metrics(tmp_path / "run")]
    assert spent[0] > 1.3 * STEP and spent[-2] < 3 * STEP <= spent[-1]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"training__tokens": 100}, r"training\.(tokens|flops).*training\.(tokens|flops)"),
        ({"lora__rank": 2}, r"training\.flops cannot be used with lora\.rank"),
        ({"job__task": "vision_language"}, r"training\.flops"),
    ],
)
def test_it_is_refused_by_name(tmp_path, settings, words):
    with pytest.raises(UserError, match=words):
        preflight(load_config(job(tmp_path, 1e12, **settings)), 1)


def test_a_model_of_unknown_cost_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("flame.tasks.text.model.is_measurable", lambda model, family: False)
    with pytest.raises(UserError, match=r"training\.flops cannot be used, since"):
        steps_of(job(tmp_path, 1e12, TINY | {"model_type": "olmo2"}))
