"""`flame sweep`, and the ranking that it shares with `flame report`."""

import csv
import json
import logging
import re
import subprocess
import sys

import pytest
from matplotlib.image import imread

from flame.cli import report, sweep
from flame.config.loading import load_config
from flame.errors import EXIT_STOPPED, FlameError, UserError
from flame.log import Failure, report_failure, run_command
from flame.tools.status import find_runs
from flame.tools.sweep import running
from flame.tools.sweep.grid import make_runs
from tests.support.jobs import TINY, read_metrics, run_tiny, tiny_job

SWEEP_WITHOUT_TORCH = """
import sys
from flame.cli.sweep import main
from flame.log import run_command
sys.exit(run_command(main, sys.argv[1:]) or "torch" in sys.modules)
"""


@pytest.fixture
def started(monkeypatch):
    """The runs that the sweep starts, here on forked ranks, which start faster."""
    folders = []

    def launch(config, module, argv, **options):
        folders.append(config.job.dump_folder.rpartition("/")[2])
        status = run_tiny(argv)
        return status.exit_status if isinstance(status, FlameError) else status

    monkeypatch.setattr(running, "launch", launch)
    monkeypatch.setattr(running, "setup_logging", lambda **options: None)
    return folders


def job(folder, **settings):
    sizes = {"training__steps": 4, "training__global_batch_size": 4, "validation__steps": 1}
    return tiny_job(folder, **sizes | {"validation__dataset": folder / "text.jsonl"} | settings)


def table(folder):
    with open(folder / "run/sweep.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_it_ranks_goes_past_a_divergence_and_skips_what_is_done(tmp_path, started, capsys):
    argv = [*job(tmp_path), "--seeds=2", "--vary"]
    assert sweep.main([*argv, "optimizer.lr=1e30,1e-5,1e-2"]) == 0
    rows, run = table(tmp_path), tmp_path / "run"
    assert [(r["optimizer.lr"], r["seeds"], r["diverged"]) for r in rows] == [
        ("1e-2", "2", "0"),
        ("1e-5", "2", "0"),
        ("1e30", "0", "2"),
    ]
    a, b = (
        read_metrics(run / f"optimizer.lr=1e-2_seed={seed}")[-1]["val_loss"] for seed in (42, 43)
    )
    assert float(rows[0]["val_loss"]) == pytest.approx((a + b) / 2)
    assert float(rows[0]["standard_error"]) == pytest.approx(abs(a - b) / 2) and a != b
    assert (rows[0]["parameters"], float(rows[0]["tokens"])) == ("156352", 4 * 4 * 48)
    assert 0.8 < float(rows[0]["flops"]) / (6 * 156352 * 768) < 1.2
    assert "The best beats the second" in capsys.readouterr().out
    assert imread(run / "sweep.png").std() > 0.05

    del started[:]
    assert sweep.main([*argv, "optimizer.lr=1e30,1e-2,1.01e-2"]) == 0
    assert started == [f"optimizer.lr=1.01e-2_seed={seed}" for seed in (42, 43)]
    assert "The best two cannot be told apart" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"was run with other values of training\.seq_len"):
        sweep.main([*argv, "optimizer.lr=1e-2", "--training.seq_len=32"])

    assert (
        report.main(
            [*map(str, sorted(run.glob("optimizer.lr=1e-*"))), f"--output={tmp_path}/a.png"]
        )
        == 0
    )
    first = next(line for line in capsys.readouterr().out.splitlines() if line.startswith("1 "))
    assert f"{(a + b) / 2:.4f} +/- {abs(a - b) / 2:.4f}  2" in first and "156,352" in first


def test_any_batch_is_scored_on_the_same_documents(tmp_path, started):
    argv = job(tmp_path, optimizer__lr=0, training__steps=1, validation__steps=None)
    assert (
        sweep.main([*argv, "--validation.tokens=500", "--vary=training.global_batch_size=4,8"]) == 0
    )
    first, second = (float(row["val_loss"]) for row in table(tmp_path))
    assert first == pytest.approx(second, abs=1e-6)


def test_a_sweep_ends_as_soon_as_two_runs_have_scored_other_documents(tmp_path, started):
    (tmp_path / "held.txt").write_text("some words\n" * 500)
    argv = job(tmp_path, training__steps=1, validation__dataset=tmp_path / "held.txt")
    argv += ["--validation.steps=-1", "--vary=training.max_text_document_kib=1,2,3"]
    with pytest.raises(UserError, match="cannot be ranked"):
        sweep.main([word for word in argv if word != "--validation.steps=1"])
    assert len(started) == 2


def test_a_sweep_is_not_widened_with_another_model_data_or_batch(tmp_path, started, monkeypatch):
    def sweep_over(rates, *more):
        return sweep.main([*argv, *more, f"--vary=optimizer.lr={rates}"])

    argv = job(
        tmp_path, training__steps=1, training__global_batch_size=None, training__batch_size=4
    )
    assert sweep_over("1e-3") == 0
    for name, key, edit in (
        ("model.json", "model.config", ('"hidden_size": 64', '"hidden_size": 128')),
        ("text.jsonl", "training.dataset", ("fox", "cat")),
    ):
        before = (tmp_path / name).read_text()
        (tmp_path / name).write_text(before.replace(*edit))
        with pytest.raises(UserError, match=f"other contents in the files of {key}"):
            sweep_over("1e-3,2e-3")
        (tmp_path / name).write_text(before)
    (tmp_path / "model.json").write_text(json.dumps(TINY, indent=2, sort_keys=True))
    monkeypatch.setattr(sweep, "world_size", lambda: 2)
    assert sweep_over("1e-3") == 0
    with pytest.raises(UserError, match="global_batch_size of 4, where it would now be 8"):
        sweep_over("1e-3,2e-3")
    with pytest.raises(UserError, match=r"a step has 4 rows, and with .* 8\. Set training"):
        sweep.main([*argv, "--vary=parallelism.tensor_parallel_degree=1,2"])
    assert len(started) == 1
    assert sweep_over("1e-3,2e-3", "--training.global_batch_size=4") == 0


def test_a_sweep_of_an_earlier_release_goes_on_with_its_held_out_rows(tmp_path):
    argv = job(tmp_path, validation__steps=None)
    (folder := tmp_path / "run/seed=42").mkdir(parents=True)
    record = {"format_version": 1, "settings": {"validation.steps": 20}}
    (folder / ".sweep.json").write_text(json.dumps(record))
    runs = make_runs(load_config(argv), argv, [], 2, lambda config: 1)
    assert [run.config.validation.steps for run in runs] == [20, 20]


def test_a_stopped_run_stops_the_sweep_and_values_stay_text(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "launch", lambda *args, **options: EXIT_STOPPED)
    monkeypatch.setattr(running, "setup_logging", lambda **options: None)
    varied = ["--vary", "job.description==1+1,../$(x)", "training.data_probs=[1],[2]"]
    assert sweep.main([*job(tmp_path), *varied]) == EXIT_STOPPED
    assert [each.timing() for each in find_runs(tmp_path / "run")] == ["not started"] * 4
    assert [(row["job.description"], row["training.data_probs"]) for row in table(tmp_path)] == [
        (text, probs) for text in ("'=1+1", "../$(x)") for probs in ("[1]", "[2]")
    ]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary=optimizer.lr"], "write it as KEY=A,B"),
        (["--vary=optimizer.lrr=1,2"], "Did you mean optimizer.lr"),
        (["--vary=optimizer.lr=1,fast"], "must be a number"),
        (["--vary=training.seed=1,2"], "Use --seeds"),
        (["--vary=training.dataset=builtin,gone.txt"], "With training.dataset=gone.txt: "),
        (["--seeds=1000000"], "the limit is 1,000"),
        (["--validation.dataset="], "Set validation.dataset"),
        (["--vary=validation.dataset=mock,builtin"], "Give all runs the same validation keys"),
        (["--vary=training.global_batch_size=4,8"], "Set validation.tokens in place of"),
        (["--vary=training.seq_len=32,48"], "Set validation.tokens in place of"),
    ],
)
def test_a_mistake_in_any_run_is_refused_before_the_first(tmp_path, started, flags, words):
    with pytest.raises(UserError, match=words):
        sweep.main([*job(tmp_path), *flags])
    assert started == []


@pytest.mark.parametrize(
    ("varied", "rows", "named"),
    [
        (["training.batch_size=2,4", "optimizer.lr=1e-3,2e-3"], 4, ["training.batch_size"]),
        (["training.batch_size=2,4"], None, []),
        (["training.global_batch_size=2,4"], None, []),
        (["activation_checkpoint.mode=none,full"], 4, ["activation_checkpoint.mode"]),
        (["job.config_file={0}/Muon.toml,{0}/Adam.toml"], 4, []),
    ],
)
def test_a_key_that_changes_only_the_speed_gets_a_notice(tmp_path, caplog, varied, rows, named):
    for name in ("Muon", "Adam"):
        (tmp_path / f"{name}.toml").write_text(f"optimizer.name = '{name}'")
    varied = [word.format(tmp_path) for word in varied]
    argv = job(tmp_path, training__global_batch_size=rows, validation__steps=None)
    assert sweep.main([*argv, "--job.dry_run", "--vary", *varied]) == 0
    assert [line.split()[0] for line in caplog.messages if "speed and rounding" in line] == named


@pytest.mark.slow
def test_a_run_gets_two_lines_on_the_terminal_and_its_whole_log_in_its_folder(tmp_path):
    (held := tmp_path / "held.jsonl").write_text('{"text": "some words"}\n' * 50 + "{oops\n")
    argv = job(
        tmp_path, validation__dataset=held, validation__steps=-1, training__max_bad_records=9
    )
    command = [sys.executable, "-c", SWEEP_WITHOUT_TORCH, *argv, "--seeds=2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = ["There are 2 runs, of which 2 are left."]
    for number, seed in enumerate((42, 43), 1):
        run = tmp_path / f"run/seed={seed}"
        loss = read_metrics(run)[-1]["val_loss"]
        expected += [
            f"Run {number} of 2: {run}",
            f"Run {number} of 2 took T. Its held-out loss is {loss:.4f}.",
        ]
        log = (run / "logs/rank-0.log").read_text()
        assert "step 4/4" in log and f"Skipped {held}" in log
    said = [re.sub(r"took \w+", "took T", line[9:]) for line in done.stderr.splitlines()]
    # Both runs have this notice, and this warning.
    assert said.pop(0).startswith("For a global batch of 4 rows")
    assert said.pop(2).startswith(f"warning: Skipped {held}")
    assert said == expected
    assert len(done.stdout.splitlines()) == 4 and "held-out loss" in done.stdout


def test_a_warning_or_an_error_of_every_run_is_shown_once(tmp_path, monkeypatch, capsys):
    def launch(config, module, argv, **options):
        logging.getLogger("flame.engine").info("step 1")
        logging.getLogger("flame.engine").warning("A slow kernel.")
        cause = "No room." if config.training.seed < 44 else "No disk."
        report_failure(Failure("error", f"{cause} See {config.job.dump_folder}."))
        return 1

    monkeypatch.setattr(running, "launch", launch)
    assert run_command(sweep.main, [*job(tmp_path), "--seeds=3"]) == 1
    said = capsys.readouterr().err
    words = ("step 1", "warning: A slow kernel.", "error: No room.", "error: No disk.")
    assert [said.count(each) for each in words] == [0, 1, 1, 1]
    logs = re.findall(r"Run \d of 3 failed after .* Its logs are in (.*)\.", said)
    assert logs == [f"{tmp_path}/run/seed={seed}/logs" for seed in (42, 43, 44)]
