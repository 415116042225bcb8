"""Drawing a report: one picture of one or several runs, with tokens along every x axis."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import IO, Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from flame.engine.harness.library import BITS_PER_BYTE
from flame.metrics.progress import short_count
from flame.run_folder import PICTURE_MARK
from flame.tools.results.forecast import forecast_of
from flame.tools.results.ranking import shared_measure
from flame.tools.results.run_log import RunLog, difference_lines, labels, with_ancestors

# A longer curve is drawn as this many means, in a band of their extremes so that spikes show.
CURVE_POINTS = 400
MIX_POINTS = 60
MOST_DIFFERENCES = 12
MOST_LAYER_NAMES = 12
NORM_TITLES = {"weight": "Weight norm", "gradient": "Gradient norm", "update": "Update norm"}
BITS_TITLE = "Tasks: the right answer's bits per byte"
# The loss axis is fitted to what follows this share of the run, which the first fall would dwarf.
OPENING = 0.02

# By name, and then by step.
Scores = dict[str, dict[int, float]]

STYLE: Any = {
    "text.parse_math": False,  # A $ in a folder's name is a dollar sign.
    "font.size": 9,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "grid.color": "0.92",
    "legend.frameon": False,
}
_RESTART: Any = {"linestyle": ":", "linewidth": 1.2}
_BRANCH: Any = {"linestyle": "--", "linewidth": 1}
_STAGE: Any = {"color": "0.7", "linewidth": 0.8}
_SKIP: Any = {"marker": "x", "linestyle": "none", "markersize": 6}
_EVENT: Any = {"linestyle": "none", "markersize": 7, "markeredgecolor": "0.15", "zorder": 3}
_EVENT_MARKERS = {"spike": "^", "rollback": "<", "hardware_fault": "s", "failure": "X"}
_SOURCE_DASHES: Any = ("--", ":", "-.")


@matplotlib.rc_context(STYLE)
def save_figure(figure: Figure, file: IO[bytes], format: str) -> None:
    figure.savefig(file, format=format, dpi=110, metadata={"Creator": PICTURE_MARK})


@matplotlib.rc_context(STYLE)
def draw(logs: Sequence[RunLog]) -> Figure:
    """Return the figure. It has panels for experts, layers and scores only if a run logged them."""
    notes = _footnotes(logs)
    logs = list(map(with_ancestors, logs))
    has_experts = any(np.isfinite(log.training["expert_load"]).any() for log in logs)
    scored = _score_panels(logs)
    layered = next((log for log in logs if log.training.names_under("layers")), None)
    rows = 2 + math.ceil((2 * has_experts + len(scored)) / 3) + (layered is not None)
    figure = Figure(figsize=(13, 3.6 * rows + 0.17 * len(notes)), layout="constrained")
    loss, validation, rate, norm, speed, mix, *spare = figure.subplots(rows, 3).flat
    layers = [spare.pop(0) for _ in NORM_TITLES] if layered else []
    experts = [spare.pop(0) for _ in range(2 * has_experts)]
    scores = [spare.pop(0) for _ in scored]
    for axes in spare:
        axes.remove()
    curves = [
        (loss, "loss", "Training loss"),
        (rate, "lr", "Learning rate"),
        (norm, "grad_norm", "Gradient norm"),
        (speed, "tokens_per_s", "Tokens a second"),
    ]
    if has_experts:
        curves.append((experts[0], "expert_load", "Busiest expert's tokens over the mean"))
        curves.append((experts[1], "idle_experts", "Idle experts"))
        experts[1].yaxis.set_major_formatter(PercentFormatter(1))
    for axes, key, title in curves:
        axes.set_title(title)
        for index, log in _branches_first(logs):
            _curve(axes, log.tokens_at(log.training["step"]), log.training[key], index)
            _mark_events(axes, log, index, with_skips=axes in (loss, norm))
    _fit_loss_axis(loss, logs)
    _scale_norm_axis(norm, logs)
    for axes in (rate, *experts):
        axes.set_ylim(bottom=0)
    speed.set_ylim(0, speed.get_ylim()[1] * 1.05)
    speed.yaxis.set_major_formatter(FuncFormatter(tick))
    _validation(validation, logs)

    _name_stages(rate, logs[0])
    if layered:
        _layers(figure, layers, layered, layered.run.resolve().name)
    for axes, (title, by_run) in zip(scores, scored.items(), strict=True):
        axes.set_title(title)
        _scores(axes, logs, by_run, math.inf if title == BITS_TITLE else 1)

    by_tokens = [loss, validation, rate, norm, speed, *experts, *layers, *scores]
    if len(logs) == 1:
        _mix_over_time(mix, logs[0])
        by_tokens.append(mix)
    else:
        _mix_by_run(mix, logs)
    end = max(log.tokens_at(log.training["step"][-1]) for log in logs)
    for axes in by_tokens:
        axes.set_xlim(0, 1.02 * end or 1)
        axes.set_xlabel("tokens")
        axes.xaxis.set_major_formatter(FuncFormatter(tick))
    _legend(figure, logs)
    if notes:
        figure.supxlabel("\n".join(notes), x=0.01, ha="left", family="monospace", fontsize=9)
    return figure


def _branches_first(logs: Sequence[RunLog]) -> list[tuple[int, RunLog]]:
    """Order the runs so that a parent is drawn last, and shared steps show in its colour."""
    return sorted(enumerate(logs), key=lambda entry: entry[1].parent is None)


def tick(value: float, _: object) -> str:
    """Format a tick's value briefly, such as 1.5B."""
    return short_count(value).replace("G", "B")


def _bins(count: int, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Split `count` points into at most `most` bins, and return their starts and lengths."""
    starts = np.unique(np.linspace(0, count, most, endpoint=False).astype(int))
    return starts, np.diff(starts, append=count)


def _curve(axes: Axes, x: np.ndarray, y: np.ndarray, index: int) -> None:
    x, y, colour = x[np.isfinite(y)], y[np.isfinite(y)], f"C{index}"
    if len(y) > CURVE_POINTS:
        starts, sizes = _bins(len(y), CURVE_POINTS)
        low, high = np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)
        x, y = (np.add.reduceat(values, starts) / sizes for values in (x, y))
        axes.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0.5)
    axes.plot(x, y, color=colour, linewidth=1.3, marker="." if len(y) < 3 else "")


def _mark_events(axes: Axes, log: RunLog, index: int, with_skips: bool) -> None:
    frame, colour = axes.get_xaxis_transform(), f"C{index}"
    restarts = log.tokens_at(log.restarts)
    axes.vlines(restarts, 0, 1, color=colour, transform=frame, label="restarts", **_RESTART)
    if starts := [start for start in log.stages.values() if start]:
        reached = np.array(starts)[np.array(starts) < log.training["step"][-1]]
        axes.vlines(log.tokens_at(reached), 0, 1, transform=frame, **_STAGE)
    if log.parent:
        at = [log.tokens_at(np.array(log.parent[1]))]
        axes.vlines(at, 0, 1, color=colour, transform=frame, **_BRANCH)
    if with_skips and len(skips := log.tokens_at(log.skips)):
        skips = skips[:: -(-len(skips) // CURVE_POINTS)]
        height = np.full(len(skips), 0.975 - 0.03 * index)
        axes.plot(skips, height, color=colour, transform=frame, label="skips", **_SKIP)
    for row, (kind, marker) in enumerate(_EVENT_MARKERS.items() if with_skips else ()):
        if steps := [event.step for event in log.events if event.event == kind]:
            x, y = log.tokens_at(np.array(steps)), np.full(len(steps), 0.93 - 0.05 * row)
            axes.plot(x, y, marker, color=colour, transform=frame, label=kind, **_EVENT)


def _name_stages(axes: Axes, log: RunLog) -> None:
    for name, start in log.stages.items():
        if start < log.training["step"][-1]:
            at = (float(log.tokens_at(np.array(start))), 0.02)
            style: Any = {"textcoords": "offset points", "rotation": 90, "color": "0.35"}
            axes.annotate(name, at, (3, 0), xycoords=axes.get_xaxis_transform(), **style)


def _layers(figure: Figure, panels: list[Axes], log: RunLog, label: str) -> None:
    names, lines = log.training.names_under("layers"), log.training
    colours = matplotlib.colormaps["viridis"].resampled(len(names))
    for axes, (norm, title) in zip(panels, NORM_TITLES.items(), strict=True):
        axes.set_title(f"{title} by layer, in {_shortened(label, 20)}")
        for index, name in enumerate(names):
            values = lines["layers", name, norm]
            x, y = log.tokens_at(lines["step"])[values > 0], values[values > 0]
            axes.plot(x, y, color=colours(index), linewidth=1, marker="." * (len(y) < 3))
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(tick))
        axes.yaxis.set_minor_formatter(NullFormatter())
    bar = figure.colorbar(ScalarMappable(Normalize(0, len(names)), colours), ax=panels[-1])
    shown = np.unique(np.linspace(0, len(names) - 1, MOST_LAYER_NAMES).round().astype(int))
    bar.set_ticks(
        (shown + 0.5).tolist(), labels=[_shortened(names[i], 20) for i in shown], fontsize=7
    )


def _score_panels(logs: Sequence[RunLog]) -> dict[str, list[Scores]]:
    """Return each run's scores for every panel that has any, by the panel's title."""
    panels = {
        "Tasks": [
            {f"{t} {m}": s for (t, m), s in log.tasks.items() if m != BITS_PER_BYTE} for log in logs
        ],
        BITS_TITLE: [
            {t: s for (t, m), s in log.tasks.items() if m == BITS_PER_BYTE} for log in logs
        ],
        "flame eval": [log.scores for log in logs],
    }
    return {title: by_run for title, by_run in panels.items() if any(by_run)}


def _scores(axes: Axes, logs: Sequence[RunLog], by_run: Sequence[Scores], most: float) -> None:
    names = list(dict.fromkeys(name for scores in by_run for name in scores))
    # Perplexities would flatten the accuracies. The summary has them all.
    shares = [
        n for n in names if all(0 <= v <= most for s in by_run for v in s.get(n, {}).values())
    ]
    markers = dict(zip(shares or names, "os^Dv*PX", strict=False))
    for index, log in enumerate(logs):
        for name, marker in markers.items():
            by_step = by_run[index].get(name, {})
            x, y = log.tokens_at(np.array(list(by_step))), list(by_step.values())
            axes.plot(x, y, color=f"C{index}", marker=marker, markersize=5, linewidth=1)
    handles = [
        Line2D([], [], color="0.3", marker=marker, linewidth=1) for marker in markers.values()
    ]
    axes.legend(handles, map(_shortened, markers), fontsize=8)


def _fit_loss_axis(axes: Axes, logs: Sequence[RunLog]) -> None:
    tails = [
        log.training["loss"][log.training["step"] > OPENING * log.training["step"][-1]]
        for log in logs
    ]
    shown = np.concatenate(tails)
    shown = shown[np.isfinite(shown)]
    if len(shown) and (margin := 0.05 * np.ptp(shown)):
        axes.set_ylim(shown.min() - margin, shown.max() + margin)


def _scale_norm_axis(axes: Axes, logs: Sequence[RunLog]) -> None:
    norms = np.concatenate([log.training["grad_norm"] for log in logs])
    norms = norms[norms > 0]
    if len(norms) and norms.max() > 20 * norms.min():
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(tick))
    else:
        axes.set_ylim(bottom=0)


def _validation(axes: Axes, logs: Sequence[RunLog]) -> None:
    measure = shared_measure(logs)
    axes.set_title(f"Validation {measure.replace('_', ' ')}")
    legend: dict[str, Line2D] = {}
    for index, log in _branches_first(logs):
        lines, colour = log.validation, f"C{index}"
        x = np.where(np.isnan(lines["tokens"]), log.tokens_at(lines["step"]), lines["tokens"])
        marker = "o" if len(x) <= 40 else ""
        axes.plot(x, lines[f"val_{measure}"], color=colour, marker=marker, markersize=4)
        if measure == "loss" and (forecast := forecast_of(log)):
            axes.axhspan(forecast.low, forecast.high, color=colour, alpha=0.15, linewidth=0)
            ended = f", result {forecast.result:.3f}" if forecast.result else ""
            line = axes.axhline(forecast.loss, color=colour, dashes=(8, 3), linewidth=1)
            legend[f"forecast {forecast.loss:.3f}{ended}"] = line
        for name in lines.names_under("val_sources"):
            if name not in legend:
                dashes = _SOURCE_DASHES[len(legend) % len(_SOURCE_DASHES)]
                legend[name] = Line2D([], [], color="0.3", linestyle=dashes, linewidth=1)
            style: Any = {"linestyle": legend[name].get_linestyle(), "linewidth": 1, "marker": "."}
            axes.plot(x, lines["val_sources", name, measure], color=colour, **style)
    if legend:
        axes.legend(legend.values(), map(_shortened, legend), fontsize=8)
    if not any(len(log.validation) for log in logs):
        _say(axes, "none yet: see validation.dataset")


def _mix_over_time(axes: Axes, log: RunLog) -> None:
    axes.set_title("Data mix")
    if not (mix := log.mix):
        return _say(axes, "not logged")
    starts, sizes = _bins(len(log.training), min(MIX_POINTS, len(log.training)))
    tokens = np.array([np.add.reduceat(values, starts) for values in mix.values()])
    ends = log.tokens_at(log.training["step"][starts + sizes - 1])
    shares = tokens / np.maximum(tokens.sum(0), 1)
    shares = np.hstack([shares[:, :1], shares])
    areas = axes.stackplot(np.append(0, ends), shares, step="pre", colors=_source_colours(len(mix)))
    axes.set_ylim(0, 1)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(
        areas[::-1], map(_shortened, reversed(mix)), frameon=True, fontsize=8, loc="lower left"
    )


def _mix_by_run(axes: Axes, logs: Sequence[RunLog]) -> None:
    axes.set_title("Data mix")
    mixes = [{name: tokens.sum() for name, tokens in log.mix.items()} for log in logs]
    if not (names := list(dict.fromkeys(name for mix in mixes for name in mix))):
        return _say(axes, "not logged")
    places, left, bars = np.arange(len(mixes)), np.zeros(len(mixes)), []
    for name, colour in zip(names, _source_colours(len(names)), strict=True):
        shares = [mix.get(name, 0) / max(sum(mix.values()), 1) for mix in mixes]
        bars.append(axes.barh(places, shares, 0.7, left, color=colour))
        left = left + shares
    axes.set_yticks(places, [_shortened(label, 14) for label in labels(logs)])
    # The lower part of the panel is left to the legend.
    axes.set(xlim=(0, 1), ylim=(len(mixes) * (1.15 + 0.1 * min(len(names), 10)) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(False)
    axes.legend(bars, map(_shortened, names), fontsize=8, loc="lower left")


def _source_colours(count: int) -> list[Any]:
    """Return colours paler than the runs', so that neither is taken for the other."""
    palette = cycle(matplotlib.colormaps["Set2"]([0, 2, 3, 4, 5, 6, 7, 1]).tolist())
    return [tuple(next(palette)) for _ in range(count)]


def _legend(figure: Figure, logs: Sequence[RunLog]) -> None:
    entries = [
        (Line2D([], [], color=f"C{index}"), f"{name} ({log.status.state})" if log.status else name)
        for index, (name, log) in enumerate(zip(labels(logs), logs, strict=True))
    ]
    for kind, marker in _EVENT_MARKERS.items():
        if any(event.event == kind for log in logs for event in log.events):
            handle = Line2D([], [], color="0.6", marker=marker, **_EVENT)
            entries.append((handle, kind.replace("_", " ")))
    if any(len(log.restarts) for log in logs):
        entries.append((Line2D([], [], color="0.3", **_RESTART), "restart"))
    if any(len(log.skips) for log in logs):
        entries.append((Line2D([], [], color="0.3", **_SKIP), "skipped step"))
    if any(log.parent for log in logs):
        entries.append((Line2D([], [], color="0.3", **_BRANCH), "branch"))
    handles, names = zip(*entries, strict=True)
    columns = max(1, 130 // (max(map(len, names)) + 8))
    figure.legend(handles, names, loc="outside upper left", ncols=columns, fontsize=11)


def _footnotes(logs: Sequence[RunLog]) -> list[str]:
    """Return the settings that differ, in as many lines as a picture has room for."""
    lines = difference_lines(logs)
    if left_out := len(lines[1 + MOST_DIFFERENCES :]):
        lines[-left_out:] = [f"and {left_out} more"]
    return [textwrap.wrap(line, 160, max_lines=1)[0] for line in lines]


def _shortened(name: str, most: int = 44) -> str:
    return name if len(name) <= most else f"\u2026{name[1 - most :]}"


def _say(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, color="0.4", ha="center", transform=axes.transAxes)
    axes.set_yticks([])
