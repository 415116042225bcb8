"""What a sweep says of planted losses: the best values, the edges, an ablation, and its folder."""

import csv
import json
import math
import re
import shutil
from pathlib import Path

import pytest
from matplotlib.image import imread
from scipy import stats

from flame.cli import report, sweep
from flame.errors import UserError
from flame.tools.sweep import results
from flame.tools.sweep.axes import combinations
from tests.tools.sweep.planted import job, noise, plant, width_of

WIDTH = "model.overrides.hidden_size"


@pytest.fixture
def figures(monkeypatch):
    """The figures that a report makes. Rendering them is slow, and left out."""
    found = []
    monkeypatch.setattr(results, "write_figure", lambda figure, path: found.append(figure))
    return found


@pytest.fixture
def swept(tmp_path, monkeypatch, capsys):
    def run(loss_of, flags, status=0):
        plant(monkeypatch, loss_of)
        assert sweep.main([*job(tmp_path), *flags.split()]) == status
        return re.sub(" +", " ", capsys.readouterr().out)

    return run


def table(folder):
    with open(folder / "sweep.csv", newline="") as file:
        return list(csv.DictReader(file))


def by_rate(config):
    """The best rate is 1e-2 at a width of 32, and halves as the width doubles."""
    excess = config.optimizer.lr / (0.32 / width_of(config))
    return (
        math.nan if excess > 5 else 4 - math.log(width_of(config)) / 5 + math.log(excess) ** 2 / 50
    )


def test_keys_that_are_joined_change_together():
    words = ["a.x=1,2", "with", "a.y=[s3://b,c],7", "with", "a.z=5,5", "b.x=with,8"]
    steps = [{"a.x": "1", "a.y": "[s3://b,c]", "a.z": "5"}, {"a.x": "2", "a.y": "7", "a.z": "5"}]
    assert combinations(words, [], 1) == [s | {"b.x": x} for s in steps for x in ("with", "8")]
    changes = [{}, {"b.x": "1"}, {"b.x": "2"}, {"b.x": "1", "b.y": "3"}]
    ablated = ["b.x=1,2", "b.x=1", "with", "b.y=3"]
    assert combinations(["a.x=1"], ablated, 1) == [{"a.x": "1"} | each for each in changes]


@pytest.mark.parametrize(
    ("varied", "ablated", "words"),
    [
        ("a.x=1,2 with a.y=1", "", "a.x has 2, and a.y has 1"),
        ("a.x=1,2 with", "", "--vary with: write it as"),
        ("with a.x=1,2", "", "--vary with: write it as"),
        ("a.x=1,1 with a.y=2,2", "", "repeats a value: a.x=1 a.y=2"),
        ("a.x=1 with a.x=2", "", "a.x is given twice"),
        ("a.x=1,2", "a.x=3", "a.x is given twice"),
        ("", "a.x=3 a.x=3", "--ablate repeats a value"),
        ("", "training.seed=3", "--ablate cannot take training.seed"),
    ],
)
def test_a_slip_in_the_flags_is_named(varied, ablated, words):
    with pytest.raises(UserError, match=words):
        combinations(varied.split(), ablated.split(), 1)


def test_each_size_has_a_line_with_its_best_rate(swept, figures):
    sizes = f"{WIDTH}=32,128,1024 with training.tokens=1e6,4e6,9e6"
    said = swept(by_rate, f"--vary optimizer.lr=1e-3,3e-3,1e-2 {sizes}")
    assert re.findall(r"\n model.*=(\d+) \S+ (\S+) [\d.]+ ?(.*)", said) == [
        ("32", "1e-2", "at the edge: try 3e-2"),
        ("128", "3e-3", ""),
        ("1024", "1e-3", "at the edge: try 3e-4"),
    ]
    assert "times the FLOPs of others" in said and f"The best {WIDTH}" not in said
    (axes,) = figures[0].axes
    assert axes.get_xscale() == "log" and len(axes.containers) == 3
    drawn = {marker: [] for marker in "ox"}
    for line in axes.lines:
        if line.get_markersize() > 6:
            drawn[line.get_marker()] += list(line.get_xdata())
    assert drawn == {"o": [1e-2, 3e-3, 1e-3], "x": [3e-3, 1e-2]}
    assert sum("best at the edge" in text.get_text() for text in axes.texts) == 2


@pytest.mark.parametrize(
    ("varied", "best", "ending"),
    [
        ("optimizer.lr=1e-3,2e-3,4e-3", 1, "4e-3, at the edge: try 8e-3"),
        ("optimizer.lr=0.001,0.002,0.003", 1, "0.003, at the edge: try 0.004"),
        ("optimizer.weight_decay=0,0.01,0.1", -1, "0"),
        ("optimizer.weight_decay=0.1,0.25,0.4", -1, "0.1, at the edge: try 0"),
        ("optimizer.beta2=0.9,0.99", 1, "0.99, at the edge: try 0.999"),
        ("lr_scheduler.decay_ratio=0.4,0.6,0.8", 1, "0.8, at the edge: try 1"),
        ("lr_scheduler.decay_ratio=0.5,1", 1, "1"),
        ("training.global_batch_size=1,2,4", -1, "1"),
        ("training.global_batch_size=3,6", 1, "6, at the edge: try 12"),
        ("training.tokens=1e6,2e6", 1, "2e6, at the edge, where runs cost the most"),
        ("optimizer.lr=1e-3,2e-3", 0, "1e-3"),
    ],
)
def test_the_next_value_is_one_that_the_key_takes(swept, figures, varied, best, ending):
    key = varied.partition("=")[0]
    section, field = key.split(".")
    said = swept(
        lambda c: 9 - best * math.log1p(getattr(getattr(c, section), field)) / 9, f"--vary {varied}"
    )
    assert f"The best {key} is {ending}.\n" in said


def test_a_diverged_value_bounds_the_grid(swept, figures):
    said = swept(by_rate, "--vary optimizer.lr=1e-3,3e-3,1e-1")
    assert "The best optimizer.lr is 3e-3.\n" in said


def test_sizes_at_one_cost_are_placed_by_their_parameters(swept, figures):
    sizes = ",".join(f'{{"hidden_size":{width}}}' for width in (32, 64))
    said = swept(
        lambda c: 9 - width_of(c) / 64, f"--training.flops=1e12 --vary model.overrides={sizes}"
    )
    assert "at the edge: try a model of 819k parameters" in said and "times the FLOPs" not in said


def test_an_ablation_is_paired_by_seed(tmp_path, swept, figures):
    def loss(config):
        gain = 0.02 * (config.optimizer.weight_decay == 0) - 0.02 * (config.optimizer.eps == 1e-4)
        luck = config.training.seed % 3 + noise(config, 0.001)
        return math.nan if config.optimizer.lr == 9 else 3 + luck - gain

    changes = "optimizer.lr=9 optimizer.eps=1e-4 optimizer.beta1=0.8 optimizer.weight_decay=0"
    said = swept(loss, f"--seeds=3 --ablate {changes}")
    verdicts = re.findall(r"\n optimizer\.(\w+)=.* [03] (\D+)(?=\n optim|\n\n)", said)
    assert verdicts == [
        ("weight_decay", "better"),
        ("beta1", "within chance"),
        ("eps", "worse"),
        ("lr", "diverged"),
    ]
    best = table(tmp_path)[0]
    (base,) = (row for row in table(tmp_path) if row["val_loss"] and not row["difference"])
    losses = [list(map(float, row["val_losses"].split())) for row in (best, base)]
    mean, margin = float(best["difference"]), float(best["difference_margin"])
    assert (mean - margin, mean + margin) == pytest.approx(
        stats.ttest_rel(*losses).confidence_interval()
    )


@pytest.mark.slow
def test_a_report_of_the_folder_has_every_run_of_a_widened_sweep(tmp_path, swept, capsys):
    swept(by_rate, "--vary optimizer.lr=1e-3,3e-3")
    swept(lambda config: None, "--vary optimizer.lr=1e-2,0.001 --seeds=2", status=1)
    (tmp_path / "sweep.png").unlink(missing_ok=True)
    assert report.main([str(tmp_path)]) == 0
    assert "The best optimizer.lr is 3e-3, so far." in capsys.readouterr().out
    rows = [(float(r["optimizer.lr"]), r["seeds"], r["unfinished"]) for r in table(tmp_path)]
    assert rows == [(3e-3, "1", "0"), (1e-3, "1", "1"), (1e-2, "0", "2")]
    assert imread(tmp_path / "sweep.png").std() > 0.05
    assert report.main([str(tmp_path), f"--output={tmp_path / 'a.svg'}"]) == 0
    assert "optimizer.lr" in (tmp_path / "a.svg").read_text()


def test_a_report_names_what_else_differs_between_the_sweeps_of_a_folder(tmp_path, swept, figures):
    swept(by_rate, "--vary optimizer.lr=1e-3 --optimizer.weight_decay=0")
    swept(by_rate, "--vary optimizer.lr=3e-3")
    assert report.main([str(tmp_path)]) == 0
    rows = [(row["optimizer.lr"], row["optimizer.weight_decay"]) for row in table(tmp_path)]
    assert rows == [("0.003", "0.1"), ("0.001", "0.0")]


def test_the_folder_of_a_released_sweep_opens(tmp_path, figures):
    shutil.copytree(Path(__file__).with_name("released"), tmp_path, dirs_exist_ok=True)
    assert report.main([str(tmp_path)]) == 0
    assert [(row[WIDTH], row["seeds"]) for row in table(tmp_path)] == [("32", "1"), ("16", "1")]


def test_a_key_that_is_newer_than_a_runs_record_is_held_to_its_default(
    tmp_path, swept, figures, monkeypatch
):
    swept(by_rate, "--seeds=1")
    record = json.loads((path := tmp_path / "seed=42/.sweep.json").read_text())
    del record["settings"]["training.flops"]
    path.write_text(json.dumps(record))
    monkeypatch.undo()
    with pytest.raises(UserError, match=r"was run with other values of training\.flops"):
        sweep.main([*job(tmp_path), "--training.flops=1e9"])
