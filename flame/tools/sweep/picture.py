"""Drawing a sweep: the loss along each numeric key, an ablation's changes, or the plain ranking."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter, NullLocator
from matplotlib.transforms import ScaledTranslation

from flame.redaction import redact
from flame.tools.results.figure import STYLE, tick
from flame.tools.results.ranking import Setting, verdict
from flame.tools.sweep.ablation import Effect
from flame.tools.sweep.axes import Values, spelt
from flame.tools.sweep.tuning import MOST_LINES, Axis, Line, best_lines

MOST_ROWS, MOST_AXES, MOST_TICKS = 40, 3, 9
# Lines differ in shape too, for a page that is printed in grey.
_MARKERS = "osD^vPhp<>"
_ARROWS = "\u2190\u2192"
_BEST: Any = {"marker": "o", "markersize": 14, "markerfacecolor": "none", "linestyle": "none"}
_DIVERGED: Any = {"marker": "x", "markersize": 7, "markeredgewidth": 1.8, "linestyle": "none"}
_SEED: Any = {"marker": ".", "markersize": 4, "alpha": 0.45, "linestyle": "none"}


@matplotlib.rc_context(STYLE)
def draw(ranked: Sequence[Setting], along: Sequence[Axis], changes: Sequence[Effect]) -> Figure:
    """Return the picture. It has the runs' curves too, if they were validated along the way."""
    along = along[:MOST_AXES]
    has_curves = any(len(run.validation) > 1 for each in ranked for run in each.runs)
    has_curves &= bool(along) or not changes
    names = dict.fromkeys(spelt(each.change) for each in changes) or ([] if along else ranked)
    rows = min(len(names), MOST_ROWS)
    row_height = 0.34 + 0.08 * min(len({id(each.base) for each in changes}), MOST_LINES)
    widths = [5.6] * len(along) + [8.0] * bool(rows) + [5.6] * has_curves
    height = max(4.4 if along or has_curves else 2.4, 1.3 + row_height * rows)
    figure = Figure(figsize=(sum(widths) + 0.8, height), layout="constrained")
    panels = list(figure.subplots(1, len(widths), squeeze=False).flat)
    for axes, axis in zip(panels, along, strict=False):
        _along(axes, axis, ranked[0].title)
    if changes:
        _changes(panels[len(along)], changes)
    elif rows:
        _ranking(panels[0], ranked[:MOST_ROWS])
        note = textwrap.fill(verdict(ranked), round(13 * sum(widths)))
        figure.supxlabel(note, x=0.01, ha="left", fontsize=10)
    if has_curves and along:
        _curves_along(panels[-1], along[0], ranked[0].title)
    elif has_curves:
        _curves(panels[-1], ranked[:MOST_LINES], f"{ranked[0].title.capitalize()} of each run")
    return figure


def _along(axes: Axes, axis: Axis, title: str) -> None:
    """Draw the mean loss against a key, with each seed, the best value and the diverged runs."""
    lines, frame = best_lines(axis), axes.get_xaxis_transform()
    heading, labels = _labels([line.others for line in lines])
    handles, levels = [], 0
    for index, line in enumerate(lines):
        style: Any = {"color": f"C{index}", "marker": _MARKERS[index], "markersize": 4.5}
        x, points = list(line.points), list(line.points.values())
        # The mean of the seeds that survived would flatter a setting.
        means = [np.nan if each.diverged or each.mean is None else each.mean for each in points]
        errors = [each.error or np.nan for each in points]
        axes.errorbar(x, means, errors, capsize=3, linewidth=1.4, elinewidth=1, **style)
        handles.append(Line2D([], [], **style))
        for place, each in line.points.items():
            axes.plot([place] * len(each.losses), each.losses, color=f"C{index}", **_SEED)
        if lost := [place for place, each in line.points.items() if each.diverged]:
            height = [0.97 - 0.04 * levels] * len(lost)
            axes.plot(lost, height, color=f"C{index}", transform=frame, **_DIVERGED)
            levels += 1
        if line.best is not None:
            axes.plot(line.best, line.points[line.best].mean or 0, color=f"C{index}", **_BEST)
    _scale(axes, axis)
    low, high = axes.get_ylim()
    axes.set_ylim(low - 0.1 * (high - low), high + 0.05 * levels * (high - low))
    _mark_edges(axes, axis, lines)
    entries = list(zip(handles, labels, strict=True)) if len(lines) > 1 else []
    entries.append((Line2D([], [], color="0.3", **_BEST | {"markersize": 10}), "best"))
    entries += [(Line2D([], [], color="0.3", **_DIVERGED), "diverged")] * bool(levels)
    _legend(axes, entries, heading if len(lines) > 1 else "")
    has_errors = any(each.error for line in lines for each in line.points.values())
    axes.set_ylabel(title + " (mean \u00b1 standard error)" * has_errors)
    shown = f", for the best {len(lines)} of {len(axis.lines)}" * (len(lines) < len(axis.lines))
    name = "model size" if axis.counts_parameters else _short(axis.key)
    axes.set_title(f"Final {title} by {name}{shown}")


def _scale(axes: Axes, axis: Axis) -> None:
    """Give the x axis its scale, and a tick at each value that was tried."""
    places = dict(sorted(axis.places.items(), key=lambda entry: entry[1]))
    values = list(places.values())
    if axis.is_log and values[0] == 0:
        axes.set_xscale("symlog", linthresh=values[1], linscale=np.log10(values[2] / values[1]))
    elif axis.is_log:
        axes.set_xscale("log")
    scale = axes.xaxis.get_transform()
    low, high = scale.transform(np.array([values[0], values[-1]]))
    limits = scale.inverted().transform(
        np.array([1.09 * low - 0.09 * high, 1.09 * high - 0.09 * low])
    )
    axes.set_xlim(*limits)
    labels = [tick(x, None) for x in values] if axis.counts_parameters else list(places)
    kept, last = [], -np.inf
    for index, at in enumerate(scale.transform(np.array(values))):
        if at - last >= (high - low) / (MOST_TICKS + 1):  # A label needs room.
            kept.append(index)
            last = at
    axes.set_xticks([values[index] for index in kept], [labels[index] for index in kept])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel(f"parameters ({axis.key})" if axis.counts_parameters else axis.key)


def _mark_edges(axes: Axes, axis: Axis, lines: Sequence[Line]) -> None:
    """Put an arrow beside each best value at the edge, and below them the values to try next."""
    to_try: dict[bool, list[str]] = {}
    for index, line in enumerate(lines):
        if line.best is not None and line.inner is not None and (value := axis.to_try(line)):
            to_try.setdefault(is_up := line.best > line.inner, []).append(value)
            at, offset = (line.best, line.points[line.best].mean or 0), (16 if is_up else -16, 0)
            style: Any = {"ha": "center", "va": "center", "color": f"C{index}", "fontsize": 12}
            axes.annotate(_ARROWS[is_up], at, offset, textcoords="offset points", **style)
    for is_up, values in to_try.items():
        words = ["best at the edge: try " + ", ".join(dict.fromkeys(values)), _ARROWS[is_up]]
        style = {"ha": "right" if is_up else "left", "transform": axes.transAxes, "color": "0.25"}
        axes.text(0.99 if is_up else 0.01, 0.02, " ".join(words[:: 1 if is_up else -1]), **style)


def _changes(axes: Axes, found: Sequence[Effect]) -> None:
    """Draw each change's effect on the loss, with its interval, in a colour for each base."""
    names = list(dict.fromkeys(spelt(each.change) for each in found))[:MOST_ROWS]
    bases = list({id(each.base): each.base for each in found}.values())[:MOST_LINES]
    frame, handles = axes.get_yaxis_transform(), []
    for index, base in enumerate(bases):
        style: Any = {"color": f"C{index}", "marker": _MARKERS[index], "markersize": 5}
        handles.append(Line2D([], [], **style))
        for each in found:
            if each.base is not base or (name := spelt(each.change)) not in names:
                continue
            y, moved = (
                names.index(name) + 0.6 * ((index + 0.5) / len(bases) - 0.5),
                each.differences,
            )
            axes.plot(moved, [y] * len(moved), color=f"C{index}", **_SEED)
            if each.changed.diverged:
                text: Any = {"transform": frame, "color": f"C{index}", "fontsize": 8}
                axes.text(0.995, y, each.verdict, ha="right", va="center", **text)
            elif each.mean is not None:
                fill = "white" if each.verdict == "within chance" else f"C{index}"
                axes.errorbar(each.mean, y, xerr=each.margin, capsize=3, mfc=fill, **style)
    axes.axvline(0, color="0.3", linewidth=1, zorder=1)
    _name_rows(axes, map(_short, names))
    has_errors = any(each.error is not None for each in found)
    key = " (mean, 95% interval and each seed; hollow: within chance)" * has_errors
    axes.set_xlabel(f"lower is better{key}")
    axes.set_title(f"Change in {bases[0].title} from the base")
    heading, labels = _labels([base.values for base in bases])
    losses = ["" if base.mean is None else f" (base {base.mean:.3f})" for base in bases]
    if len(bases) > 1:
        _legend(axes, list(zip(handles, map(str.__add__, labels, losses), strict=True)), heading)
    else:
        axes.set_title(f"Change in {bases[0].title} from the base{losses[0].replace('base ', '')}")


def _ranking(axes: Axes, ranked: Sequence[Setting]) -> None:
    for place, setting in enumerate(ranked):
        colour = f"C{place}" if place < MOST_LINES else "0.5"
        axes.plot(setting.losses, np.full(len(setting.losses), place + 0.22), color=colour, **_SEED)
        if setting.mean is not None:
            axes.errorbar(setting.mean, place, xerr=setting.error, fmt="o", color=colour, capsize=4)
        if setting.diverged:
            frame = axes.get_yaxis_transform()
            axes.text(1, place - 0.15, f"{setting.diverged} diverged", transform=frame, ha="right")
    _name_rows(axes, (each.name for each in ranked))
    axes.set_xlabel("mean, standard error, and each seed")
    axes.set_title(f"Final {ranked[0].title}")


def _name_rows(axes: Axes, names: Iterable[str]) -> None:
    wrapped = [textwrap.fill(name, 48, max_lines=2, break_on_hyphens=False) for name in names]
    axes.set_yticks(range(len(wrapped)), wrapped)
    axes.set_ylim(len(wrapped) - 0.5, -0.5)


def _curves_along(axes: Axes, axis: Axis, title: str) -> None:
    """Draw the curves of each line's best setting, or those of all settings of a single line."""
    lines = best_lines(axis)
    if len(lines) > 1:
        best = [Setting("", []) if line.best is None else line.points[line.best] for line in lines]
        return _curves(axes, best, f"{title.capitalize()} of each line's best")
    points = [each for each in lines[0].points.values() if each.runs]
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, len(points)))
    _curves(axes, points, f"{title.capitalize()} of each run", list(colours))
    handles = [Line2D([], [], color=colour) for colour in colours]
    labels = [redact(each.values[axis.key]) for each in points]
    _legend(axes, list(zip(handles, labels, strict=True)), _short(axis.key))


def _curves(
    axes: Axes, settings: Sequence[Setting], title: str, colours: Sequence[Any] = ()
) -> None:
    for index, setting in enumerate(settings):
        for run in setting.runs:
            x, y = run.validation["tokens"], run.validation[setting.measure]
            colour = colours[index] if colours else f"C{index}"
            axes.plot(x, y, color=colour, linewidth=1, marker="." * (len(x) <= 20))
    ends = [tokens for each in settings if (tokens := each.per_run("tokens"))]
    if ends and max(ends) > 5 * min(ends):  # The short runs would be squeezed against the axis.
        axes.set_xscale("log", nonpositive="mask")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_xlim(left=0)
    axes.set_xlabel("tokens")
    axes.set_title(title)
    axes.xaxis.set_major_formatter(FuncFormatter(tick))


def _labels(settings: Sequence[Values]) -> tuple[str, list[str]]:
    """Return a legend's heading and labels. Keys that all settings have go in the heading."""
    keys = [key for key in settings[0] if len({each.get(key) for each in settings}) > 1]
    if all(each.keys() == settings[0].keys() for each in settings):
        labels = [redact(", ".join(each[key] for key in keys)) for each in settings]
        return _short(", ".join(keys)), labels
    return "", [_short(spelt(each)) for each in settings]


def _legend(axes: Axes, entries: Sequence[tuple[Line2D, str]], heading: str) -> None:
    """Put a legend below the panel, where it hides no point."""
    handles, labels = zip(*entries, strict=True)
    labels = tuple(textwrap.fill(label, 70, max_lines=2) for label in labels)
    widths = [len(label) + 6 for label in labels]
    columns = len(labels) if sum(widths) <= 80 else max(1, 80 // max(widths))
    below = axes.transAxes + ScaledTranslation(0, -0.42, axes.figure.dpi_scale_trans)
    place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": below}
    axes.legend(
        handles, labels, title=textwrap.fill(heading, 70), ncols=columns, columnspacing=1.2, **place
    )


def _short(text: str) -> str:
    """Drop the names of tables from keys, since a field's own name says enough."""
    return re.sub(r"\b(model\.overrides|optimizer\.options)\.", "", text)
