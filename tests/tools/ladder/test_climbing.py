"""Whole ladders, and the forecast in the report of the run that follows."""

import csv
import json
import math
from pathlib import Path

import pytest
from matplotlib.image import imread

from flame.cli import ladder, report
from flame.config.loading import load_config
from flame.engine.plan import count_epoch
from flame.errors import EXIT_STOPPED, FlameError, UserError
from flame.launch import slurm
from flame.optim.schedule import lr_factor
from flame.tools import submit
from flame.tools.ladder import climbing, runs
from flame.tools.results.figure import draw
from flame.tools.results.run_log import read_run_log
from flame.tools.sweep import running
from flame.tools.sweep.grid import SweepRun
from tests.support.jobs import read_metrics, run_tiny, tiny_job


def job(folder, **settings):
    (folder / "held-out.jsonl").write_text('{"text": "a lazy dog sleeps under the tree"}\n')
    own = {
        "validation__dataset": folder / "held-out.jsonl",
        "training__steps": None,
        "training__tokens": 60 * 12 * 48,
        "lr_scheduler__warmup_steps": None,
        "training__warmup_steps": 6,  # Another spelling of a key that the rungs set.
        "lr_scheduler__decay_ratio": 0.25,
    }
    return tiny_job(folder, **own | settings)


@pytest.fixture
def queue(monkeypatch):
    """SLURM's queue, as configs. A run that leaves it has a loss that is best at the rate 0.1."""
    submitted, queue = set(), []

    def add(config):
        submitted.add(config.job.dump_folder)
        queue.append(config)
        return ""

    def status(run):
        has_ended = run.config.job.dump_folder in submitted and run.config not in queue
        return "done" if has_ended else "unfinished"

    def logs():
        return {slurm.log_path(Path(config.job.dump_folder)) for config in queue}

    monkeypatch.setattr(submit, "submit", add)
    monkeypatch.setattr(slurm, "logs_of_queued_jobs", logs)
    monkeypatch.setattr(
        climbing, "check_runs", lambda runs, *_: [r for r in runs if status(r) != "done"]
    )
    monkeypatch.setattr(climbing, "report", lambda plan, outcome: f"rate {outcome.rate}")
    monkeypatch.setattr(SweepRun, "status", status)
    monkeypatch.setattr(
        runs, "final_loss", lambda run: math.log(run.config.optimizer.lr / 0.1) ** 2
    )
    return queue


def test_slurm_gets_one_phase_at_a_time_without_the_jobs_layout(tmp_path, queue, capsys):
    layout = {"slurm__nodes": 8, "slurm__gpus_per_node": 2, "training__batch_size": 2}
    layout |= {"parallelism__tensor_parallel_degree": 2, "parallelism__pipeline_parallel_degree": 2}
    own = job(tmp_path, **layout, optimizer__lr=0.012, checkpoint__folder=tmp_path / "store")
    argv, phases = [*own, "--flops=3e11", "--slurm"], []
    assert ladder.main(argv) == 0  # So the next start finds these runs waiting.
    while ladder.main(argv) == 0 and queue:
        phases.append(queue[:])
        queue.clear()
    first, fourth, fifth, trunks, cooldowns = phases
    rates = [config.optimizer.lr for config in first + fourth + fifth]
    assert rates == [0.004, 0.012, 0.036, 0.108, 0.324] and len(cooldowns) == 3 * len(trunks)
    assert capsys.readouterr().out.endswith("rate 0.1\n")
    configs = [config for phase in phases for config in phase]
    assert {(c.parallelism.tensor_parallel_degree, c.slurm.nodes) for c in configs} == {(1, 3)}
    assert len({each.checkpoint.folder for each in configs}) == len(configs)
    last = f"{trunks[-1].checkpoint.folder}/step-{trunks[-1].training.steps}"
    assert cooldowns[-1].checkpoint.initial_load_path == last


def test_a_dry_run_shows_the_rungs_and_writes_nothing(tmp_path, capsys, caplog):
    assert ladder.main([*job(tmp_path), "--flops=1e11", "--job.dry_run"]) == 0
    rows = {line[:7].strip(): line.split() for line in capsys.readouterr().out.splitlines()}
    assert rows["size 1"][2:4] == ["16", "2"] and rows["the job"][2:5] == ["64", "4", "139k"]
    assert float(rows["in all"][-1]) == pytest.approx(1e11, rel=0.05)
    assert "The data repeats" in caplog.text and not (tmp_path / "run").exists()
    assert "The ladder costs 318% of the job" in caplog.text


@pytest.mark.slow
def test_a_ladder_resumes_forecasts_and_its_recipe_trains(tmp_path, monkeypatch, capsys):
    started, folder = [], tmp_path / "run"

    def launch(config, module, argv, **options):
        started.append(Path(config.job.dump_folder).name)
        status = run_tiny(argv, stop_after_polls=3 if started.count("size-2-trunk") == 1 else 10**9)
        return status.exit_status if isinstance(status, FlameError) else status

    monkeypatch.setattr(running, "launch", launch)
    monkeypatch.setattr(running, "setup_logging", lambda **options: None)
    folder.mkdir()
    (folder / "recipe.toml").write_text("# Mine")
    argv = [*job(tmp_path, optimizer__lr=3e-2), "--flops=1.2e10"]
    assert ladder.main(argv) == EXIT_STOPPED and not (folder / "forecast.json").exists()
    assert ladder.main(argv) == 0 and len(started) == len(set(started)) + 1
    forecast = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert forecast == json.loads((folder / "forecast.json").read_text())
    assert (folder / "replaced/recipe.toml").read_text() == "# Mine"
    assert imread(folder / "ladder.png").std() > 0.05

    # Each step is trained once, and a branch has the schedule of a run of its length.
    steps = [[m for m in read_metrics(run) if "lr" in m] for run in (folder / "rungs").iterdir()]
    spent = sum(len(own) * own[-1]["flops"] / own[-1]["step"] for own in steps)
    assert spent == pytest.approx(forecast["ladder_flops"], rel=1e-4)  # Metrics have six digits.
    assert spent == pytest.approx(1.2e10, rel=0.2)
    with open(folder / "ladder.csv") as file:
        last = list(csv.DictReader(file))[-1]
    *trained, scored = read_metrics(folder / "rungs" / last["run"])
    own, end = load_config(argv[:-1]).lr_scheduler, scored["step"]
    assert (scored["tokens"], scored["val_loss"]) == (int(last["tokens"]), float(last["val_loss"]))
    assert [line["lr"] / float(last["lr"]) for line in trained] == pytest.approx(
        [lr_factor(own, step, end) for step in range(end - len(trained) + 1, end + 1)], abs=0.1
    )
    at = f"--at={forecast['parameters']},{forecast['tokens']}"
    assert ladder.main(["--fit", str(folder / "ladder.csv"), at]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["val_loss"] == forecast["val_loss"]
    with pytest.raises(UserError, match=r"other values of training\.steps.*--flops"):
        ladder.main([*argv, "--flops=2e10"])

    def report_of(name, *more):
        own = [f"--job.dump_folder={tmp_path / name}"] if more else []
        assert run_tiny([f"--job.config_file={folder / 'recipe.toml'}", *own, *more]) == 0
        assert report.main([str(tmp_path / name), f"--output={tmp_path / 'report.svg'}"]) == 0
        return capsys.readouterr().out

    text, result = report_of("run/run"), read_metrics(folder / "run")[-1]
    assert (result["tokens"], result["step"]) == (forecast["tokens"], 60)
    assert f"{forecast['val_loss']:.4f} (95% interval" in text
    assert f"The run's {result['val_loss']:.4f} is" in text
    legend = draw([read_run_log(folder / "run")]).axes[1].get_legend()
    assert legend.texts[0].get_text().startswith("forecast")
    rows_in_an_epoch = count_epoch(load_config([*argv[:-1], "--training.prepack"])) // 48
    early = ["--training.stop_at_step=1", "--validation.interval=1"]
    assert "at the last step" in report_of("seed", *early, "--training.seed=1")
    epochs = f"--training.epochs={(60 * 12 - 6) / rows_in_an_epoch}"
    assert "at the last step" in report_of("epochs", *early, epochs)
    assert "95%" not in report_of("rate", *early, "--optimizer.lr=1e-4")
    (tmp_path / "held-out.jsonl").write_text('{"text": "another fox"}\n')
    assert "95%" not in report_of("scored", *early)
