"""Drawing ladder.png: the runs with their law and the forecast, the law's misses, and the rates."""

import math
import re

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from flame.tools.ladder.forecast import Forecast, count, is_largest
from flame.tools.results.figure import STYLE, tick

_JOB = "C3"


@matplotlib.rc_context(STYLE)
def draw(forecast: Forecast, trials: dict[float, float], rate: float) -> Figure:
    """`trials` has the smallest size's loss by learning rate, and `rate` is the one chosen."""
    figure = Figure(figsize=(11, 5.2), layout="constrained")
    panels = figure.subplot_mosaic([["law", "misses"], ["law", "rates"]], width_ratios=[1.7, 1])
    runs = forecast.runs
    colours = matplotlib.colormaps["viridis"](np.linspace(0.8, 0.05, runs.sizes.max() + 1))
    _law(panels["law"], forecast, colours)
    _misses(panels["misses"], forecast, colours)
    _rates(panels["rates"], trials, rate, colours[0])
    return figure


def _law(axes: Axes, forecast: Forecast, colours: np.ndarray) -> None:
    law, runs, wild = forecast.law, forecast.runs, forecast.left_out
    for size, colour in enumerate(colours):
        own = runs.only(runs.sizes == size)
        tokens = np.geomspace(own.tokens.min() / 1.1, own.tokens.max() * 1.3)
        axes.plot(tokens, law.loss(own.parameters[0], tokens), color=colour, linewidth=1.2)
        axes.plot(own.tokens, own.losses, "o", color=colour, label=count(own.parameters[0]))
    if len(wild):
        axes.plot(wild.tokens, wild.losses, "x", color="0.4", label="left out")
    tokens = np.geomspace(forecast.tokens / 3, forecast.tokens)
    axes.plot(tokens, law.loss(forecast.parameters, tokens), "--", color=_JOB, linewidth=1.2)
    axes.errorbar(
        forecast.tokens,
        forecast.loss,
        [[forecast.loss - forecast.low], [forecast.high - forecast.loss]],
        fmt="D",
        color=_JOB,
        capsize=4,
        label=f"{count(forecast.parameters)}, the job",
    )
    # A wide interval must not flatten the runs.
    low, high = min(forecast.loss, runs.losses.min()), max(forecast.loss, runs.losses.max())
    room = (high - low) or 1
    axes.set_ylim(max(axes.get_ylim()[0], low - room / 2), min(axes.get_ylim()[1], high + room / 2))
    a, b = (re.sub(r"e\+?(-?)0*(\d+)", r"\\cdot 10^{\1\2}", f"{n:.3g}") for n in (law.A, law.B))
    formula = f"L = {law.E:.2f} + {a} / N^{{{law.alpha:.3f}}} + {b} / D^{{{law.beta:.3f}}}"
    axes.text(0.02, 0.02, f"${formula}$", transform=axes.transAxes, parse_math=True, fontsize=11)
    interval = f"95% interval: {forecast.low:.3f} to {forecast.high:.3f}"
    axes.set(title=f"Forecast: {forecast.loss:.3f} ({interval})", ylabel="held-out loss")
    axes.legend(title="parameters (N)", alignment="left", loc="upper right")
    _log_axis(axes, "tokens (D)")


def _misses(axes: Axes, forecast: Forecast, colours: np.ndarray) -> None:
    runs = forecast.runs
    axes.axhline(0, color="0.5", linewidth=0.8)
    axes.scatter(runs.tokens, np.expm1(forecast.law.errors(runs)), 22, colours[runs.sizes])
    if forecast.first_law:
        largest = runs.only(is_largest(runs))
        misses = np.expm1(forecast.first_law.errors(largest))
        label = "largest size, when held out"
        axes.plot(largest.tokens, misses, "s", color=colours[-1], fillstyle="none", label=label)
        axes.margins(y=0.25)
        axes.legend(fontsize=8, borderaxespad=0, handletextpad=0.2)
    axes.set(title="The law's misses", ylabel="law / run \u2212 1")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _log_axis(axes, "tokens (D)")


def _rates(axes: Axes, trials: dict[float, float], rate: float, colour: np.ndarray) -> None:
    axes.plot(list(trials), list(trials.values()), "o-", color=colour, linewidth=1.2)
    for diverged in (tried for tried, loss in trials.items() if loss == math.inf):
        frame = axes.get_xaxis_transform()
        axes.text(diverged, 0.95, "diverged", transform=frame, ha="center", va="top", color="0.4")
    axes.axvline(rate, color="0.3", linestyle=":", linewidth=1.2, label=f"chosen: {rate:.2g}")
    axes.set(title="The rate, on the smallest size", xlabel="learning rate", ylabel="held-out loss")
    axes.set(xscale="log", xlim=(min(trials) / 1.5, max(trials) * 1.5))
    axes.set_xticks(list(trials), [f"{tried:.2g}" for tried in trials])
    axes.minorticks_off()
    axes.legend(fontsize=8, frameon=True, edgecolor="none")


def _log_axis(axes: Axes, label: str) -> None:
    axes.set(xscale="log", xlabel=label)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(tick))
    axes.xaxis.set_minor_formatter(NullFormatter())
