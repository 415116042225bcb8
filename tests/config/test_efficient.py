"""configs/efficient.toml: any recipe can find it and change it, and the quickstart extends it."""

from dataclasses import replace
from pathlib import Path

import pytest

from flame.__main__ import dispatch
from flame.config.consistency import check_consistency
from flame.config.loading import load_config
from flame.config.schema import JobConfig, OptimizerConfig, ScheduleConfig
from flame.config.stages import stage_configs
from flame.errors import UserError
from flame.optim.schedule import lr_factor
from tests.support.jobs import assert_same_curve, run_tiny, tiny_job, trace_job

EXTENDS = '[job]\nextends = "efficient.toml"\n'


def learning(config):
    return config.optimizer, config.scaling, config.init, config.lr_scheduler


@pytest.fixture
def efficient():
    return load_config(["--job.config_file", "configs/efficient.toml"])


@pytest.mark.parametrize("name", ["efficient.toml", "configs/efficient.toml"])
def test_the_shipped_file_serves_unless_one_lies_beside_the_recipe(load, tmp_path, efficient, name):
    recipe = f'[job]\nextends = "{name}"'
    assert learning(load(recipe)) == learning(efficient)
    (tmp_path / "configs").mkdir()
    (tmp_path / name).write_text("[optimizer]\nlr = 0.5")
    assert load(recipe).optimizer == OptimizerConfig(lr=0.5)


def test_no_other_missing_file_is_replaced(load):
    for name in ("mine/efficient.toml", "llama_8B_float8.toml"):
        with pytest.raises(UserError, match="does not exist"):
            load(f'[job]\nextends = "{name}"')


@pytest.mark.parametrize("name", ["efficient", "quickstart"])
def test_flame_init_copies_it(tmp_path, name):
    assert dispatch(["init", name, str(tmp_path)]) == 0
    assert (tmp_path / "efficient.toml").read_text() == Path("configs/efficient.toml").read_text()


@pytest.mark.parametrize(
    ("own", "factors"),
    [
        ("warmup_steps = 40", {20: 0.5, 40: 1}),
        ("decay_steps = 10\nlr_min = 0", {91: 1, 96: 0.5}),
        ('decay_type = "constant"', {100: 1}),
    ],
)
def test_a_recipes_own_schedule_wins(load, own, factors):
    config = load(f"{EXTENDS}[lr_scheduler]\n{own}")
    assert not config.idle
    assert {step: lr_factor(config.lr_scheduler, step, 100) for step in factors} == factors


def test_stages_keep_it_and_may_have_their_own_rate(load, efficient):
    stages = '[[stages]]\nname = "a"\nsteps = 9\n[[stages]]\nname = "b"\nsteps = 9\n'
    first, second = stage_configs(load(f"{EXTENDS}{stages}optimizer.lr = 1e-3"))
    assert learning(first) == learning(efficient)
    assert second.optimizer == replace(efficient.optimizer, lr=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--training.steps=5",
        "--lora.rank=0 --job.task=causal_lm",
        "--checkpoint.initial_load_path=a --checkpoint.initial_load_model_weights_only=false",
    ],
)
def test_the_quickstart_extends_it(efficient, flags):
    assert learning(load_config(flags.split())) == learning(efficient)


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer.name=AdamW",
        "--lora.rank=4",
        "--checkpoint.initial_load_path=a",
        "--job.task=classify --job.plugins=examples/classify.py",
    ],
)
def test_under_flags_that_it_does_not_suit_the_quickstart_is_plain(flags):
    config = load_config(flags.split())
    check_consistency(config)
    schedule = ScheduleConfig(warmup_fraction=0.05, decay_ratio=0.4)
    plain = JobConfig(optimizer=OptimizerConfig(lr=2e-3), lr_scheduler=schedule)
    assert learning(config) == learning(plain)
    assert f"With {flags[2:].partition('=')[0]}, it does not extend" in config.notices[0]


@pytest.mark.parametrize("flag", ["--model.pretrained=org/model", "--lora.rank=4"])
def test_its_rates_never_meet_weights_that_began_otherwise(load, flag):
    with pytest.raises(UserError, match=r"init.embedding_std.* out of job.extends"):
        check_consistency(load(EXTENDS, flag))


def job(folder, **settings):
    own = {"optimizer__lr": None, "lr_scheduler__warmup_steps": None, "training__steps": 6}
    return tiny_job(folder, job__config_file="configs/efficient.toml", **own | settings)


@pytest.mark.slow
def test_it_keeps_its_curve_through_a_resume_on_another_layout(tmp_path):
    assert run_tiny(job(tmp_path / "whole")) == 0
    assert run_tiny(job(tmp_path / "parts", training__stop_at_step=3), 2) == 0
    assert run_tiny(job(tmp_path / "parts")) == 0
    assert_same_curve(tmp_path / "parts/run", tmp_path / "whole/run")


@pytest.mark.exhaustive
def test_the_benchmarks_muon_is_flames_until_an_option_is_set(tmp_path):
    def losses(**options):
        plugin = Path("benchmarks/recipe/trial_muon.py").resolve() if options else None
        own = {f"optimizer__options__{name}": value for name, value in options.items()}
        argv = job(tmp_path, job__plugins=plugin, optimizer__weight_decay=1, **own)
        return trace_job(argv).losses

    stock = pytest.approx(losses(), abs=1e-4)
    assert losses(normuon=False) == stock
    options = {"normuon": True, "cautious": True, "decay_steps": 4, "momentum_steps": 4}
    for name, value in options.items():
        assert losses(**{name: value}) != stock, name
