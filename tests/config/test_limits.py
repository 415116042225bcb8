"""Input that no job can mean is refused by name, before anything is made."""

import os
import subprocess
import sys

import pytest
import tomli

from flame.cli import data, export, report
from flame.config.files import read_json
from flame.config.keys import KEYS
from flame.config.loading import load_config
from flame.config.writing import public_toml
from flame.engine.preflight import preflight
from flame.errors import UserError

PATH_KEYS = [name for name in KEYS if name.endswith(("folder", "_path", "_file", ".encoder"))]
URL_KEYS = ["checkpoint.folder", "checkpoint.initial_load_path"]


@pytest.mark.parametrize(
    "name", sorted({*PATH_KEYS, "model.config", "model.pretrained"} - {*URL_KEYS})
)
def test_a_key_for_a_local_path_refuses_a_url(name):
    with pytest.raises(UserError, match=f"{name} takes no URL, but is s3://bucket/run"):
        load_config([f"--{name}", "s3://bucket/run"])


@pytest.mark.parametrize("name", URL_KEYS)
@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://id:hush/hush@bucket/run", "no password or query"),
        ("az://container/run?sig=hush", "no password or query"),
        ("s3://bucket/run*", "one folder"),
        ("s3://", "one folder"),
    ],
)
def test_a_stores_url_names_one_folder_and_holds_no_secret(name, url, message):
    with pytest.raises(UserError, match=message) as refusal:
        load_config([f"--{name}", url])
    assert "hush" not in str(refusal.value)
    load_config([f"--{name}", "abfs://container@account.example/run:1"])


@pytest.mark.parametrize(
    ("command", "words"),
    [(export, ["--path", "run"]), (report, ["run"]), (data, ["tokenize"])],
)
def test_so_does_a_commands_output(command, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main([*words, "--output", "gs://bucket/out"])
    assert "--output: takes no URL" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--training.seq_len 1e9", "seq_len must be at least 2 and at most 16777216"),
        (
            "--training.seq_len 2048 --training.global_batch_size 4194304",
            "limits are 131,072 rows.*counts rows, not tokens.*global_batch_size to 2048",
        ),
        ("--training.global_batch_size= --training.batch_size 500000", "batch_size x .* limits"),
        ("--training.seq_len 1e7 --training.global_batch_size 64", "536,870,912 tokens. Lower"),
    ],
)
def test_a_step_beyond_the_limits_is_refused(flags, message):
    with pytest.raises(UserError, match=message):
        preflight(load_config(flags.split()), 1)


@pytest.mark.parametrize("depth", [65, 300, 900, 5000])
def test_deep_nesting_is_refused(load, tmp_path, depth):
    nested, dotted = "[" * depth + "]" * depth, ".a" * depth
    (tmp_path / "m.json").write_text(f'{{"a": {nested}}}')
    for read in (
        lambda: load(f"model.overrides.a = {nested}"),
        lambda: load(f"model.overrides{dotted} = 1"),
        lambda: load("", "--model.overrides.a", nested),
        lambda: load("", f"--model.overrides.a{dotted}", "1"),
        lambda: read_json(tmp_path / "m.json", "model.config"),
    ):
        with pytest.raises(UserError, match="more than 64 levels deep"):
            read()


@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
@pytest.mark.parametrize("word", ["training", "checkpoint", "linear"])
def test_a_credential_that_is_a_word_leaves_the_recipe_whole(load, monkeypatch, variable, word):
    config = load(f"job.dump_folder = 'exp/{word}'\ntraining.dataset = '{word}.jsonl'")
    monkeypatch.setenv(variable, word)
    written = tomli.loads(public_toml(config))
    assert written["job"]["dump_folder"] == f"exp/{word}"
    assert written["training"]["dataset"] == [f"{word}.jsonl"]
    assert load(public_toml(config)).checkpoint == config.checkpoint


def test_a_dry_run_prints_any_text_under_an_ascii_locale(tmp_path):
    (tmp_path / "a.toml").write_text(
        'job.description = "Größe 中文"\ntraining.dataset = "mock"\n'
        '[model]\nconfig = "builtin"\ntokenizer_path = "bytes"',
        encoding="utf-8",
    )
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "flame", "train", "--job.dry_run", "--job.config_file"]
    printed = subprocess.check_output(
        [*command, tmp_path / "a.toml"], env=os.environ | ascii_locale
    )
    assert tomli.loads(printed.decode())["job"]["description"] == "Größe 中文"
