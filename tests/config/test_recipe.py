"""What a recipe, a stage or a sweep's run takes over from the settings below it."""

from pathlib import Path

import pytest

from flame.config.loading import load_config
from flame.config.stages import stage_configs
from flame.config.writing import to_toml
from flame.engine.plan import plan_run
from flame.errors import UserError
from flame.tools.sweep.grid import make_runs
from tests.support.recipes import recipe, stage, write_inputs


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def child(*lines):
    Path("child.toml").write_text("\n".join(['job.extends = "base.toml"', *lines]))
    return "--job.config_file=child.toml"


def test_a_run_folder_is_not_inherited():
    recipe("base", job='dump_folder = "exp/main"', checkpoint='folder = "steps"')
    config = load_config([child()])
    assert (config.job.dump_folder, config.checkpoint.folder) == ("exp/child", "steps")
    assert "not inherited from base.toml" in config.notices[0]
    assert load_config([child('job.dump_folder = "mine"')]).job.dump_folder == "mine"


@pytest.mark.parametrize("folder", ["s3://bucket/run", "/steps", "~/steps", "a/../../steps"])
def test_nor_is_a_folder_of_checkpoints_outside_it(folder):
    recipe("base", checkpoint=f'folder = "{folder}"')
    with pytest.raises(UserError, match=r"give child.toml a checkpoint.folder of its own"):
        load_config([child()])
    assert load_config([child(), "--checkpoint.folder=/own"]).checkpoint.folder == "/own"


@pytest.mark.parametrize(
    ("flags", "varied"),
    [
        (["--checkpoint.folder=../steps"], ["optimizer.lr=1,2"]),
        (["--checkpoint.folder=s3://bucket/run"], ["optimizer.lr=1,2"]),
        ([], ["checkpoint.folder=/a,/b"]),
        ([], ["job.config_file=base.toml,stored.toml"]),
        ([], ["job.description=A,a,a/b,a b"]),
        ([], ["job.description=x,x_model.name=y", "model.name=y_model.name=z,z"]),
    ],
)
def test_two_runs_of_a_sweep_never_share_a_folder(flags, varied):
    write_inputs()
    held_out = {"validation": 'dataset = "held.jsonl"'}
    recipe("stored", checkpoint='folder = "/steps"', **held_out)
    argv = [recipe("base", **held_out), *flags]
    runs = make_runs(load_config(argv), argv, varied, seeds=2, world_size=lambda config: 1)
    stores = [run.folder / run.config.checkpoint.folder for run in runs]
    for folders in (stores, [run.folder for run in runs]):
        assert len({str(folder.resolve()).casefold() for folder in folders}) == len(runs)


FIRST = stage(
    "a",
    "steps = 3",
    'training.dataset = "two.jsonl"',
    "optimizer.lr = 1",
    "lr_scheduler.warmup_steps = 2",
    "model.overrides.rope_theta = 5",
)


@pytest.mark.parametrize(
    "flag",
    [
        "training.text_field=body",
        "training.dataset=other.jsonl",
        "optimizer.lr=2",
        "lr_scheduler.warmup_fraction=0.5",
        "model.overrides.rope_theta=6",
    ],
)
def test_a_flag_that_the_first_stage_would_drop_is_refused_and_its_cure_holds(flag):
    job = recipe("r", FIRST)
    with pytest.raises(UserError, match=r"would hold in no stage.*--stages\.a\."):
        load_config([job, f"--{flag}"])
    assert load_config([job, f"--stages.a.{flag}"]) != load_config([job])


def test_a_flag_that_holds_in_some_stage_is_taken_and_told_where_it_ends():
    later = stage("b", "steps = 1", 'training.dataset = "b.jsonl"')
    job = recipe("r", stage("a", "steps = 1", "model.overrides.rope_theta = 5"), later)
    config = load_config([job, "--training.text_field=body", "--model.overrides.hidden_size=8"])
    assert [each.training.text_field for each in stage_configs(config)] == [("body",), ()]
    assert "From stage b on, its own training.text_field holds" in config.notices[0]


def test_keys_of_sources_that_only_the_first_stage_names_are_kept():
    first = stage("a", "steps = 1", 'validation.dataset = "held.jsonl"')
    config = load_config([recipe("r", first, validation='text_field = "body"')])
    assert config.validation.text_field == ("body",)


def test_a_decay_that_a_constant_shape_would_undo_is_refused():
    flat = {"lr_scheduler": 'decay_type = "constant"'}
    stages = [
        stage("main", "steps = 9"),
        stage("cool", "steps = 9", "lr_scheduler.decay_steps = 9"),
    ]
    for argv in (
        [recipe("base", **flat), "--lr_scheduler.decay_ratio=0.2"],
        [child("lr_scheduler.decay_steps = 5")],
        [recipe("r", *stages, **flat)],
    ):
        with pytest.raises(UserError, match=r"asks for a decay, but .* is constant"):
            plan_run(load_config(argv), 1)
    decaying = recipe("r", lr_scheduler="decay_steps = 5")
    assert plan_run(load_config([decaying, "--lr_scheduler.decay_type=constant"]), 1).jobs


@pytest.mark.parametrize(
    ("section", "line", "switch", "off"),
    [
        ("lora", 'export = "merged"', "lora.rank", 0),
        ("distill", "weight = 0.5", "distill.teacher", ""),
        ("mtp", "weight = 0.1", "mtp.layers", 0),
    ],
)
def test_a_section_needs_its_switch_and_is_written_with_it(section, line, switch, off):
    job = recipe("r", **{section: line})
    assert f"without {switch}" in load_config([job]).idle[0]
    config = load_config([job, f"--{switch}={off}"])
    for only_changes in (False, True):
        Path("written.toml").write_text(to_toml(config, only_changes))
        assert not load_config(["--job.config_file=written.toml"]).idle


def test_keys_of_lora_need_its_rank():
    job = recipe("r", lora='target_modules = "q_proj"')
    with pytest.raises(UserError, match=r"without lora.rank all the weights would be trained"):
        plan_run(load_config([job]), 1)
    assert plan_run(load_config([job, "--lora.rank=0"]), 1).config.lora.rank == 0
