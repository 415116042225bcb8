import os
import subprocess
import sys

import pytest
import torch

from flame.config.loading import load_config
from flame.dtensors import local
from flame.parallel.sharded import ShardedModel
from flame.tools.verify.rank import verify_job
from flame.tools.verify.verdict import render
from tests.support.jobs import TINY, tiny_job
from tests.support.ranks import run_ranks

TARGET = "model.layers.1.self_attn.k_proj.weight"
BFLOAT16 = {"training__mixed_precision_param": "bfloat16"}


def verify_with_fault(argv, factor, only_in):
    compute = ShardedModel.compute_gradients
    models = []

    def faulty(model, *args):
        result = compute(model, *args)
        if not models or models[-1] is not model:  # A suspicious step is computed twice.
            models.append(model)
        dtype = (torch.float32, torch.bfloat16)[len(models) - 1]
        if dtype in only_in and TARGET in model.parameters:
            local(model.parameters[TARGET].grad).mul_(factor)
        return result

    ShardedModel.compute_gradients = faulty
    return verify_job(load_config(argv))


def failures(argv, ranks, factor=1.0, only_in=(torch.float32, torch.bfloat16)):
    checks = run_ranks(ranks, verify_with_fault, argv, factor, only_in, init_group=False)[-1]
    failed = {check.name for check in checks if not check.passed}
    verdict = render(checks).splitlines()[-1]
    assert ("rounding does not explain" in verdict) if failed else verdict.startswith("PASS")
    return failed


def test_a_planted_error_of_five_percent_fails(tmp_path):
    argv = tiny_job(tmp_path, parallelism__pipeline_parallel_degree=2)
    assert failures(argv, 2, 1.05) == {TARGET, "(gradient norm)"}


@pytest.mark.exhaustive
def test_weights_that_start_at_zero_hide_no_error(tmp_path):
    argv = tiny_job(tmp_path, init__output_scale=0, init__head_std=0)
    assert failures(argv, 1, 1.05) == {TARGET, "(gradient norm)"}


def test_a_model_that_magnifies_rounding_is_told_from_a_fault(tmp_path):
    argv = tiny_job(
        tmp_path, TINY | {"initializer_range": 1.0}, parallelism__tensor_parallel_degree=2
    )
    checks = run_ranks(2, verify_with_fault, argv, 1.0, (), init_group=False)[0]
    worst = max(checks, key=lambda check: check.float32_error)
    lines = render(checks).splitlines()
    row = next(line for line in lines if line.startswith(worst.name)).split()
    assert row[1:3] == [f"{worst.float32_error:.1e}", f"{worst.float32_noise:.1e}"]
    assert worst.float32_noise > 1e-5
    assert lines[-1].startswith("FAIL") and "may be only rounding" in lines[-1]


def _verify_after_seed(argv, seed):
    torch.manual_seed(seed)
    return verify_job(load_config(argv))


def test_one_job_gets_the_same_figures_each_time(tmp_path):
    first, second = (
        run_ranks(1, _verify_after_seed, tiny_job(tmp_path), seed, init_group=False)[0]
        for seed in (5, 6)
    )
    assert first == second and any(check.float32_noise for check in first)


@pytest.mark.slow
def test_an_error_that_only_the_real_precision_has_fails(tmp_path):
    argv = tiny_job(tmp_path, **BFLOAT16)
    assert failures(argv, 2, 1.2, [torch.bfloat16]) == {TARGET, "(gradient norm)"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "ranks", "settings"),
    [
        (
            "qwen2-mixed-windows",
            4,
            {"context": 2, "tensor": 2, "training__varlen": True} | BFLOAT16,
        ),
        ("qwen3-tied", 4, {"pipeline": 2, "training__batch_size": 2} | BFLOAT16),
        ("llama", 2, {"model__converters": "float8", "float8__emulate": True}),
        (TINY | {"model_type": "gpt2"}, 2, {}),
    ],
    ids=["tensor x context", "shard x pipeline", "float8", "a model with dropout"],
)
def test_a_right_layout_passes(tmp_path, model, ranks, settings):
    settings = {
        k if "__" in k else f"parallelism__{k}_parallel_degree": v for k, v in settings.items()
    }
    if isinstance(model, dict):
        model = {name: value for name, value in model.items() if name != "num_key_value_heads"}
    assert failures(tiny_job(tmp_path, model, **settings), ranks) == set()


@pytest.mark.slow
def test_the_command_prints_each_parameter_and_writes_nothing(tmp_path):
    argv = tiny_job(
        tmp_path, parallelism__tensor_parallel_degree=2, training__dataset="some/hub-id"
    )
    command = [sys.executable, "-m", "flame", "verify", *argv]
    done = subprocess.run(command, env=os.environ | {"NGPU": "2"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sum(line.startswith(("model.", "lm_head.")) for line in done.stdout.splitlines()) == 21
    assert done.stdout.splitlines()[-1].startswith("PASS")
    assert not (tmp_path / "run").exists()
