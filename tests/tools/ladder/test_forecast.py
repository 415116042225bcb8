"""The fit, its interval, and `flame ladder --fit`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from flame.cli import ladder
from flame.errors import UserError
from flame.tools.ladder.forecast import make_forecast, weight_of
from flame.tools.ladder.law import Runs, fit_law
from flame.tools.ladder.table import read_runs, table_text

PLANTED = {"E": 1.7, "A": 400, "B": 410, "alpha": 0.34, "beta": 0.28}
FIT_WITHOUT_TORCH = """
import sys
from flame.__main__ import main
sys.exit(main() or "torch" in sys.modules)
"""


def planted(n, d):
    return 1.7 + 400 / n**0.34 + 410 / d**0.28


def ladder_of(sizes):
    n = np.repeat(2e7 * 2.0 ** np.arange(sizes), 3)
    return n, np.tile([5, 10, 20], sizes) * np.sqrt(n * n.max())


def grid(noise=0.0):
    n, d = (a.ravel() for a in np.meshgrid(np.geomspace(1e7, 1e10, 7), np.geomspace(1e9, 1e12, 7)))
    return n, d, planted(n, d) * np.exp(np.random.default_rng(1).normal(0, noise, len(n)))


def write(path, *columns):
    lines = (f"{n:.0f},{d:.0f},{loss}\n" for n, d, loss in zip(*columns, strict=True))
    path.write_text("parameters,tokens,val_loss\n" + "".join(lines))
    return str(path)


def test_fit_recovers_a_planted_law_without_torch(tmp_path):
    argv = ["ladder", "--fit", write(tmp_path / "runs.csv", *grid(0.001)), "--at", "70B,5e12"]
    output = subprocess.check_output([sys.executable, "-c", FIT_WITHOUT_TORCH, *argv], text=True)
    found = json.loads(output.splitlines()[-1])
    for name, tolerance in {"E": 0.01, "A": 0.2, "B": 0.2, "alpha": 0.03, "beta": 0.03}.items():
        assert found[name] == pytest.approx(PLANTED[name], rel=tolerance)
    assert found["low"] < planted(7e10, 5e12) < found["high"] < 1.03 * found["low"]
    sizes = np.geomspace(1e9, 1e12, 2000)
    best = sizes[planted(sizes, 7e10 * 5e12 / sizes).argmin()]
    assert found["best_parameters"] == pytest.approx(best, rel=0.15)
    assert found["best_parameters"] * found["best_tokens"] == pytest.approx(7e10 * 5e12)
    assert not found["warnings"]
    stored = json.loads(Path(__file__).with_name("forecast-v1.json").read_text())
    assert stored["format_version"] == found["format_version"]
    assert stored.keys() - found.keys() == {"flops", "ladder_flops", "lr"}


def test_exact_runs_give_the_exact_law_and_a_wild_one_is_left_out():
    n, d, losses = grid()
    losses[5] *= 3
    forecast = make_forecast(Runs(n, d, losses), 1e10, 1e12)
    assert vars(forecast.law) == pytest.approx(PLANTED, rel=1e-4)
    assert forecast.doubts()[0].startswith("1 run(s) lay far from the law")
    assert "3.16B parameters on 1B tokens" in forecast.doubts()[0]


def test_a_law_that_breaks_at_the_largest_size_shows_in_the_held_out_error_and_the_interval():
    n, d = ladder_of(5)
    broken = planted(n, d) * np.where(n == n.max(), 1.03, 1)
    forecast = make_forecast(Runs(n, d, broken), 4 * n.max(), 80 * n.max())
    assert forecast.held_out_error == pytest.approx(1 / 1.03 - 1, abs=1e-4)
    assert forecast.high > 1.06 * forecast.loss
    assert "The fit is poor: the smaller sizes missed the largest by 2.9%" in forecast.doubts()[0]


def test_what_lies_far_outside_the_runs_is_said():
    n, d = ladder_of(4)
    doubts = " ".join(make_forecast(Runs(n, 100 * d, planted(n, 100 * d)), 1e10, 1e12).doubts())
    assert "63 times beyond" in doubts and "far outside the 500 to 5.66k" in doubts


def test_runs_that_follow_no_law_give_numbers_and_a_warning():
    n, d = ladder_of(3)
    for losses in (np.full(9, 3.0), 6 - planted(n, d) / 2):
        forecast = make_forecast(Runs(n, d, losses), 1e9, 1e10)
        assert "The fit is poor" in " ".join(forecast.doubts())
        json.dumps(forecast.fields(), allow_nan=False)


def test_the_runs_with_the_most_weight_decide_the_law(tmp_path):
    n, d, losses = grid()
    is_small, misses = n < 5e8, []
    losses *= np.where(is_small, 1.02, 1)
    for weights in (np.ones(len(n)), map(weight_of, n, d)):
        rows = zip(n, d, losses, weights, strict=True)
        (tmp_path / "runs.csv").write_text(table_text((), rows))
        law = fit_law(read_runs(tmp_path / "runs.csv"))
        misses.append(abs(law.errors(Runs(n, d, losses))[~is_small]).mean())
    assert misses[1] < misses[0] / 2


def coverage(draws, sizes, shared, own, bend, is_weighted=False):
    """How often the interval covers a new run, and its median width over what 95% would take."""
    (n, d), covered, widths, misses = ladder_of(sizes), [], [], []
    n, d = np.append(n, 4 * n.max()), np.append(d, 80 * n.max())
    for seed in range(draws):
        random = np.random.default_rng(seed)
        noise = np.repeat(random.normal(0, shared, sizes + 1), 3)[: len(n)]
        noise += random.normal(0, own, len(n)) + bend * np.log(n / n[0]) ** 2
        losses = planted(n, d) * np.exp(noise)
        weights = np.array([*map(weight_of, n, d)])[:-1] if is_weighted else None
        forecast = make_forecast(Runs(n[:-1], d[:-1], losses[:-1], weights), n[-1], d[-1])
        covered.append(forecast.low < losses[-1] < forecast.high)
        widths.append((forecast.high - forecast.low) / 2)
        misses.append(abs(forecast.loss - losses[-1]))
    return np.mean(covered), np.median(widths) / np.quantile(misses, 0.95)


@pytest.mark.slow
def test_the_interval_covers_a_sample_of_ladders():
    covered, width = coverage(10, 5, 0.003, 0.002, 0)
    assert covered >= 0.9 and width < 3


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "case",
    [
        (5, 0.003, 0.002, 0),
        (3, 0.003, 0.002, 0),
        (4, 0, 0.003, 0),
        (5, 0.001, 0.001, 0.003),
        (5, 0.003, 0.002, 0, True),
    ],
    ids=["five sizes", "three sizes", "no shared noise", "a law that bends", "weighted"],
)
def test_the_interval_covers_about_as_often_as_it_claims(case):
    covered, width = coverage(50, *case)
    print(f"covered {covered:.0%}, at {width:.2f} times the width that 95% would take")
    assert covered >= 0.86 and width < 2.5  # Of 50 draws at 95%, fewer come once in 300 times.


@pytest.mark.parametrize(
    "text",
    [
        "parameters,tokens,val_loss\n1500000,2000000000,3.125\n",
        '\ufeffRun, Val Loss, Tokens, Parameters\r\n\r\na, 3.125, 2B, "1,500,000"\r\n,,,\r\n',
        "My runs;;\nparameters;tokens;val_loss\n1.500.000;2,00E+09;3,125\n",
        "parameters\ttokens\tval_loss\n# A note\n1.5M\t2 000 000 000\t3.125",
    ],
)
def test_a_table_reads_alike_however_it_is_saved(tmp_path, text):
    (tmp_path / "runs.csv").write_text(text)
    runs = read_runs(tmp_path / "runs.csv")
    assert [*runs.parameters, *runs.tokens, *runs.losses] == [1.5e6, 2e9, 3.125]


@pytest.mark.parametrize(
    ("loss", "cell", "weight"),
    [
        *[("3.1", cell, 53748) for cell in ("53748", "53,748", "53 748")],
        *[("3,1", "53.748", 53748), ("3,1", "1,500", 1.5), ("3.1", "1.500", 1.5)],
        *[("3.1", "0,125", 0.125), ("3,1", "0.125", 0.125)],
    ],
)
def test_a_weight_has_the_decimal_mark_of_the_loss(tmp_path, loss, cell, weight):
    (tmp_path / "runs.csv").write_text(f"parameters;tokens;val_loss;weight\n1e6;1e9;{loss};{cell}")
    assert read_runs(tmp_path / "runs.csv").weights == [weight]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "there are 0. .* at least 6 runs, of 3 sizes"),
        ([f"{n}e6,{n}e8,3" for n in range(1, 6)], "there are 5"),
        ([f"1e6,{n}e8,3" for n in range(1, 9)], "only one size"),
        ([f"{n}e6,1e8,3" for n in range(1, 9)], "only one length"),
        ([f"{n}e6,{n}e8,3" for n in (1, 2, 3)] * 3, "fewer than 6 that differ"),
        (["1e6,1e8,3", "1e6,1e9,nan"], "line 3: val_loss is 'nan', and must be a number above 0"),
        (["small,1e8,3"], "line 2: parameters is 'small'"),
        (["1e6,-1,3"], "line 2: tokens is '-1'"),
        (["14.080,1e8,3.1"], "parameters is 14.080, whose point may mark thousands"),
        (["1e6,1e8"], "line 2: val_loss is ''"),
        (["1,000,1e8,3"], "line 2 has more cells than the header"),
        (None, "no header with the columns parameters, tokens, val_loss. It begins with 'n,d"),
    ],
)
def test_runs_that_cannot_be_fitted_are_refused(tmp_path, rows, message):
    lines = ["n,d,loss"] if rows is None else ["parameters,tokens,val_loss", *rows]
    (tmp_path / "runs.csv").write_text("\n".join(lines))
    with pytest.raises(UserError, match=message):
        ladder.main(["--fit", str(tmp_path / "runs.csv"), "--at", "1e9,1e10"])


@pytest.mark.parametrize("more", [[], ["--at=1,1", "--flops=1"], ["--at=1,1", "--job.dry_run"]])
def test_fit_takes_at_and_nothing_else(more):
    with pytest.raises(UserError, match="with --at PARAMETERS,TOKENS, and no other flag"):
        ladder.main(["--fit", "runs.csv", *more])
