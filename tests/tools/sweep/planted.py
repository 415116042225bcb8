"""Sweeps whose runs train nothing, and log a loss that the test chooses."""

import json
import math
import random
from pathlib import Path

from flame.config.writing import to_toml
from flame.tools.sweep import running


def job(folder):
    """A job's flags. The sweep is in `folder`."""
    model = ["--model.config=builtin", "--model.tokenizer_path=bytes"]
    data = ["--training.dataset=mock", "--validation.dataset=mock", "--validation.tokens=100"]
    return [f"--job.dump_folder={folder}", *model, *data]


def width_of(config):
    return config.model.overrides.get("hidden_size", 64)


def plant(monkeypatch, loss_of, validations=1):
    """`loss_of(config)` is a run's final loss, NaN if it diverges, or None if it fails."""

    def launch(config, module, argv, **options):
        run, loss, training = Path(config.job.dump_folder), loss_of(config), config.training
        if loss is None:
            return 1
        (run / "logs").mkdir()
        (run / "job.toml").write_text(to_toml(config))
        if math.isnan(loss):
            (run / "logs/diverged").touch()
            return 1
        parameters = 50 * width_of(config) ** 2
        tokens = training.tokens or (training.flops or 6e4 * parameters) / 6 / parameters
        lines = []
        for step in range(1, validations + 1):
            seen = {"step": step, "tokens": tokens * step / validations}
            now = loss + math.log(validations / step) / 2
            lines += [seen | {"loss": now, "lr": 1, "flops": 6 * parameters * seen["tokens"]}]
            lines += [seen | {"val_loss": now, "val_tokens": 100, "val_data_hash": "same"}]
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        start = {"step": 0, "time": 0, "parameters": parameters}
        (run / "logs/starts.jsonl").write_text(json.dumps(start) + "\n")
        steps = None if training.tokens or training.flops else training.steps
        (run / "export.json").write_text(
            json.dumps({"format_version": 1, "origin": {"step": steps}})
        )
        return 0

    monkeypatch.setattr(running, "launch", launch)
    monkeypatch.setattr(running, "setup_logging", lambda **options: None)
    monkeypatch.setattr("flame.cli.sweep.check_runs", unchecked)


def unchecked(runs, ranks, shown):
    return [run for run in runs if run.status() == "unfinished"]


def noise(config, size):
    """A number that is the same for a run, and unrelated between runs."""
    return random.Random(Path(config.job.dump_folder).name).gauss(0, size)
