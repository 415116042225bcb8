import argparse
import shlex

import pytest

from flame.config.aliases import ALIASES
from flame.config.keys import KEYS
from flame.config.loading import is_quickstart, load_command, load_config
from flame.config.writing import to_toml
from flame.errors import UserError
from flame.plugins import TASKS


def test_flags_beat_the_file_and_the_file_beats_the_defaults(load):
    config = load("[training]\nsteps = 5\nseed = 1", "--training.steps", "7")
    assert (config.training.steps, config.training.seed, config.training.seq_len) == (7, 1, 2048)


@pytest.mark.parametrize(
    ("flags", "name", "expected"),
    [
        ("--training.compile", "training.compile", True),
        ("--training.compile --training.steps 3", "training.compile", True),
        ("--training.compile true", "training.compile", True),
        ("--checkpoint.enable_checkpoint False", "checkpoint.enable_checkpoint", False),
        ("--training.streaming=false", "training.streaming", False),
        ("--training.streaming", "training.streaming", True),
        ("--training.steps=1e4", "training.steps", 10000),
        ("--training.steps 20_000", "training.steps", 20000),
        ("--training.steps 3 --training.steps 4", "training.steps", 4),
        ("--training.seed 9007199254740993", "training.seed", 2**53 + 1),
        ("--checkpoint.load_step -1", "checkpoint.load_step", -1),
        ("--optimizer.lr 1", "optimizer.lr", 1.0),
        ("--job.description '--a b=c'", "job.description", "--a b=c"),
        ("--job.description=a=b", "job.description", "a=b"),
        ("--job.dump_folder 007", "job.dump_folder", "007"),
        ("--training.dataset a,b", "training.dataset", ("a", "b")),
        ("--training.dataset 'my file' b", "training.dataset", ("my file", "b")),
        ('--training.dataset \'["a,b", "c"]\'', "training.dataset", ("a,b", "c")),
        ("--training.dataset [ab].txt", "training.dataset", ("[ab].txt",)),
        ("--training.dataset_name a,,b", "training.dataset_name", ("a", None, "b")),
        ("--training.dataset_name a '' b", "training.dataset_name", ("a", None, "b")),
        ("--training.data_probs 0.5 1", "training.data_probs", (0.5, 1.0)),
        ("--checkpoint.exclude_from_loading", "checkpoint.exclude_from_loading", ()),
        (
            "--experimental.pipeline_parallel_schedule interleaved1f1b",
            "parallelism.pipeline_parallel_schedule",
            "Interleaved1F1B",
        ),
        (
            "--checkpoint.no_initial_load_model_weights_only",
            "checkpoint.initial_load_model_weights_only",
            False,
        ),
    ],
)
def test_flag_forms(flags, name, expected):
    value = KEYS[name].value_in(load_config(shlex.split(flags)))
    assert value == expected
    assert type(value) is type(expected)


@pytest.mark.parametrize(
    ("name", "written", "expected"),
    [
        ("training.steps", "1e4", 10000),
        ("optimizer.lr", "1", 1.0),
        ("job.time_limit", "3600", "3600"),
        ("job.time_limit", "01:30:00", "01:30:00"),
        ("activation_checkpoint.selective_ac_option", "3", "3"),
        ("training.dataset", '["a,b", "c"]', ("a,b", "c")),
        ("training.dataset", '"a, b"', ("a", "b")),
        ("training.data_dir", '",x"', (None, "x")),
        ("training.data_files", '""', ()),
        ("training.data_probs", '"0.6,0.4"', (0.6, 0.4)),
        ("training.data_probs", "1", (1.0,)),
        ("checkpoint.initial_load_path", '""', None),
    ],
)
def test_toml_forms(load, name, written, expected):
    value = KEYS[name].value_in(load(f"{name} = {written}"))
    assert value == expected
    assert type(value) is type(expected)


def test_a_flag_can_unset_what_the_file_sets(load):
    config = load("training.stop_at_step = 4", "--training.stop_at_step", "none")
    assert config.training.stop_at_step is None


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("[trainig]\nsteps = 1", r"section \[trainig\].*mean \[training\]"),
        ("[trainig]", r"section \[trainig\]"),
        ("[training]\nstep = 1", r"key training.step\. Did you mean training.steps\?"),
        ("[training]\nlr = 1", r"mean optimizer.lr\?"),
        ("[profiling]\nprofile_frq = 1", r"mean profiling.profile_freq\?"),
        ("steps = 1", r"outside any section.*steps in \[training\]"),
        ("[[training]]\nsteps = 1", "must be a section"),
        ('training.steps = "many"', 'training.steps must be a whole number, not "many"'),
        ('training.steps = "10"', "Remove the quotes"),
        ("training.steps = 1.5", "whole number, not 1.5"),
        ("training.steps = true", "whole number, not true"),
        ("training.steps = [1]", "whole number"),
        ("training.steps = 0", "at least 1, not 0"),
        ("training.steps = 1e30", r"below 2\*\*63"),
        ("training.compile = 1", "true or false"),
        ("optimizer.lr = nan", "finite"),
        ("optimizer.lr = inf", "finite"),
        ("optimizer.beta1 = 1", "at least 0 and below 1"),
        ('training.data_probs = "0.5,,0.5"', "must be a number"),
        ("training.data_probs = [1, -1]", "at least 0"),
        ('lr_scheduler.decay_type = "cos"', "one of linear, sqrt, cosine, constant"),
        ("model.overrides = 3", "must be a table"),
        ("job.dump_folder = true", "must be text"),
        ('job.config_file = "base.toml"', "cannot include another"),
    ],
)
def test_a_bad_file_is_refused_by_name(load, recipe, message):
    with pytest.raises(UserError, match=message) as caught:
        load(recipe)
    assert "my recipe.toml" in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.stpes 3", r"mean training.steps\?"),
        ("--training.batch-size 3", r"mean training.batch_size\?"),
        ("--steps 3", r"mean --training.steps\?"),
        ("-training.steps 3", r"mean --training.steps\?"),
        ("training.steps=3", r"mean --training.steps\?"),
        ("x.toml", r"mean --job.config_file x.toml\?"),
        ("--training.steps", "needs a value"),
        ("--training.steps --training.compile", "needs a value"),
        ("--training.compile maybe", "true or false"),
        ("--optimizer.lr -1e-3", "at least 0"),
        ("--optimizer.lr NaN", "finite"),
        ("--training.steps 1e999999999", "finite"),
        ("--job.dump_folder my run", "unexpected 'run'.*quotes"),
        ("--job.config_file ''", "is empty"),
        ("--job.config_file nowhere.toml", "nowhere.toml does not exist"),
        ("--job.config_file .", "cannot read"),
    ],
)
def test_a_bad_flag_is_refused_by_name(flags, message):
    with pytest.raises(UserError, match=message):
        load_config(shlex.split(flags))


@pytest.mark.parametrize(
    ("task", "name", "meant"),
    [
        ("causal_lm", "training.caption_token", None),
        ("flow_matching", "training.caption_token", "video.caption_tokens"),
        ("causal_lm", "training.max_tokens", "training.tokens"),
        ("causal_lm", "training.seq_length", "training.seq_len"),
        ("flow_matching", "training.seq_length", None),
        ("causal_lm", "optimizer.learning_rate", "optimizer.lr"),
        ("causal_lm", "distill.alpha", "distill.weight"),
        ("causal_lm", "distill.kd_alpha", "distill.weight"),
        ("causal_lm", "model.alpha", "lora.alpha"),
        ("causal_lm", "validation.task", "validation.tasks"),
        ("causal_lm", "training.log_freq", "metrics.log_freq"),
        ("causal_lm", "training.banana", None),
        ("causal_lm", "vidoe.banana", None),
    ],
)
def test_only_a_near_key_of_the_jobs_task_is_suggested(load, task, name, meant):
    in_file, in_flags = (
        [f"{name} = 1", f"--job.task={task}"],
        [f"job.task = '{task}'", f"--{name}=1"],
    )
    for given in (in_file, in_flags):
        with pytest.raises(UserError) as caught:
            load(*given)
        assert str(caught.value).endswith(f"Did you mean {meant}?" if meant else "lists the keys.")


def test_every_alias_names_a_key():
    assert {alias.target for alias in ALIASES.values()} <= KEYS.keys()
    assert not ALIASES.keys() & KEYS.keys()


def test_a_flag_beats_the_file_under_either_spelling(load):
    old, new = "training.tensor_parallel_degree", "parallelism.tensor_parallel_degree"
    assert load(f"{old} = 2", f"--{new}", "4").parallelism.tensor_parallel_degree == 4
    assert load(f"{new} = 2", f"--{old}", "4").parallelism.tensor_parallel_degree == 4
    assert load(f"{old} = 2\n{new} = 2").parallelism.tensor_parallel_degree == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("training.tensor_parallel_degree=2", "parallelism.tensor_parallel_degree=4"),
        ("checkpoint.model_weights_only=true", "checkpoint.last_save_model_weights_only=false"),
        ('model.converters=["float8"]', "float8.enable_float8_linear=false"),
        ("lr_scheduler.warmup_steps=5", "lr_scheduler.warmup_fraction=0.1"),
        ("lr_scheduler.decay_ratio=0.5", "lr_scheduler.decay_steps=3"),
    ],
)
def test_spellings_that_disagree_in_one_source_are_refused(load, first, second):
    message = f"{first.partition('=')[0]} and {second.partition('=')[0]}"
    with pytest.raises(UserError, match=message):
        load(f"{first}\n{second}")
    with pytest.raises(UserError, match=message):
        load("", f"--{first}", f"--{second}")


def test_a_flag_beats_the_files_other_way_to_say_the_same(load):
    schedule = load("lr_scheduler.warmup_fraction = 0.1", "--lr_scheduler.warmup_steps=5")
    assert schedule.lr_scheduler.warmup_fraction is None
    assert load("float8.enable_float8_linear = false", "--model.converters=float8").uses_float8
    assert not load('model.converters = "float8"', "--float8.enable_float8_linear=no").uses_float8


def test_overrides_are_typed_and_merged_field_by_field(load):
    config = load(
        "[model.overrides]\nhidden_size = 8\nvocab_size = 9\nrope_parameters.factor = 2.0",
        *shlex.split(
            "--model.overrides.hidden_size 16 --model.overrides.hidden_act gelu "
            "--model.overrides.tie_word_embeddings True --model.overrides.sliding_window null "
            "--model.overrides.rope_parameters.rope_theta 5e5 --model.overrides.ids [1,2]"
        ),
    )
    assert config.model.overrides == {
        "hidden_size": 16,
        "vocab_size": 9,
        "hidden_act": "gelu",
        "tie_word_embeddings": True,
        "sliding_window": "null",
        "rope_parameters": {"factor": 2.0, "rope_theta": 5e5},
        "ids": [1, 2],
    }


def test_the_quickstart_is_the_base_from_any_folder_and_through_its_job_toml(
    load, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    config = load_config(["--training.steps", "9"])
    assert (config.training.dataset, config.training.steps) == (("builtin",), 9)
    assert (config.model.tokenizer_path, config.job.dump_folder) == ("bytes", "exp/quickstart")
    assert "quickstart recipe is the base" in config.notices[0]
    assert is_quickstart(config)
    assert is_quickstart(load(to_toml(config)))


@pytest.mark.parametrize("flag", ["--model.config", "--model.pretrained"])
def test_a_given_model_inherits_nothing_from_the_quickstart(flag):
    config = load_config([flag, "org/model"])
    assert not is_quickstart(config)
    assert config.training == type(config.training)()


def test_pretrained_supplies_what_is_not_given():
    model = load_config(["--model.pretrained", "org/m", "--model.tokenizer_path", "bytes"]).model
    assert (model.config, model.tokenizer_path) == ("org/m", "bytes")
    assert load_config(["--model.pretrained", "org/m"]).model.tokenizer_path == "org/m"


@pytest.mark.parametrize(
    ("model", "folder"),
    [
        ("configs/transformer_1.3B.json", "exp/transformer_1.3B"),
        ("Qwen/Qwen2.5-0.5B", "exp/Qwen2.5-0.5B"),
        ("models/mine/", "exp/mine"),
        ("models/mine/config.json", "exp/mine"),
    ],
)
def test_the_run_folder_is_named_after_the_model(model, folder):
    assert load_config(["--model.config", model]).job.dump_folder == folder


def test_the_run_folder_is_named_after_the_recipe_and_knows_the_home_folder(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    assert load('model.config = "m.json"').job.dump_folder == "exp/my recipe"
    assert load('job.dump_folder = "~/run"').job.dump_folder == "/home/me/run"


def test_a_command_keeps_its_own_flags():
    parser = argparse.ArgumentParser()
    parser.add_argument("action")
    parser.add_argument("--memory", type=float)
    argv = ["show", "--training.dataset", "a", "b", "--memory=1.5", "--training.compile"]
    arguments, config = load_command(argv, parser)
    assert (arguments.action, arguments.memory) == ("show", 1.5)
    assert (config.training.dataset, config.training.compile) == (("a", "b"), True)


def test_help_lists_every_key_of_the_schema(capsys):
    for task in TASKS.names():
        with pytest.raises(SystemExit) as caught:
            load_config(["--training.steps", "bad", "--job.task", task, "--help"], hidden=())
        assert caught.value.code == 0
    text = capsys.readouterr().out
    assert [name for name in KEYS if f"--{name}" not in text] == []
