"""`flame report`: a summary of runs as text, and writing their picture to a file."""

import logging
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from flame.errors import FlameError, UserError
from flame.files import replacing
from flame.metrics.events import TROUBLE
from flame.metrics.progress import short_count
from flame.run_folder import EVENTS_FILE, METRICS_FILE, REPORT_FILE, move_foreign_aside
from flame.tools.results.forecast import forecast_of
from flame.tools.results.ranking import by_setting, describe_ranking, rank, why_unranked
from flame.tools.results.run_log import RunLog, difference_lines, read_run_log
from flame.tools.tables import table_lines

logger = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf")
MOST_EVENTS = 8


def write_picture(logs: Sequence[RunLog], output: Path) -> None:
    from flame.tools.results.figure import draw

    write_figure(draw(logs), output)


def write_figure(figure: Any, output: Path) -> None:
    """Save a matplotlib figure whole or not at all, in the format that `output`'s suffix names."""
    format = output.suffix.lower().removeprefix(".")
    if format not in FORMATS or output.is_dir():
        raise UserError(f"--output {output} must be a file that ends in .png, .svg or .pdf.")
    from flame.tools.results.figure import save_figure

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as partial, open(partial, "wb") as file:
            save_figure(figure, file, format)
    except OSError as error:
        raise FlameError(f"Cannot write {output}: {error.strerror}. Give --output.") from None


def report_on_itself(run: Path) -> None:
    """Draw a finished run's report.png. A failure is only a warning, as the run ended well."""
    metrics, output = run / METRICS_FILE, run / REPORT_FILE
    try:
        if not metrics.is_file() or not metrics.stat().st_size:
            return
        # What is newer may be a comparison that the user has made.
        if not output.is_file() or output.stat().st_mtime < metrics.stat().st_mtime:
            move_foreign_aside(run, [REPORT_FILE])
            write_picture([log := read_run_log(run)], output)
            if forecast := forecast_of(log):
                logger.info("The forecast was %s.", forecast)
            logger.info("The curves are in %s.", output)
    except Exception as error:
        logger.warning("Could not draw %s: %s", output, error)


def summarise(logs: Sequence[RunLog]) -> str:
    """Return a few lines on each run and, for several, their differences and their ranking."""
    blocks = [_describe(log) for log in logs]
    if len(logs) > 1:
        ranking = why_unranked(logs) or describe_ranking(rank(by_setting(logs)))
        blocks += [_compare(logs), ranking]
    return "\n\n".join(blocks)


def _describe(log: RunLog) -> str:
    training = log.training
    step, steps = int(training["step"][-1]), log.steps
    title = f"{log.run}: step {step:,}" + (f" of {steps:,}" if isinstance(steps, int) else "")
    status = log.status
    begun = [f"{name} from step {at + 1:,}" for name, at in log.stages.items() if at < step]
    scores = [(name, *max(by_step.items())) for name, by_step in log.scores.items()]
    rows = [
        ("state", ", ".join(filter(None, [status.state, status.timing()])) if status else ""),
        ("branch", "of {} at step {:,}".format(*log.parent) if log.parent else ""),
        ("stages", ", ".join(begun)),
        *(("earlier", setting) for setting in log.earlier_settings),
        ("loss", _training_loss(log)),
        *_validation(log),
        ("forecast", str(forecast_of(log) or "")),
        *_tasks(log),
        *(("eval", f"{value:.4f} on {name}, at step {at:,}") for name, at, value in scores),
        ("experts", _experts(log)),
        ("speed", _speed(log)),
        ("data", _mix(log)),
        *_events(log),
    ]
    lines = [f"  {line}" for line in table_lines(row for row in rows if row[1])]
    return "\n".join([f"{title}, {log.tokens_at(np.array(step)):,.0f} tokens", *lines])


def _events(log: RunLog) -> list[tuple[str, str]]:
    """A row of counts, and one for each of the latest events that went wrong."""
    skipped = int(np.nan_to_num(log.training["skipped_steps"][-1]))
    bad = [event for event in log.events if event.event in (*TROUBLE, "failure")]
    counts = {"skipped step": skipped, "restart": len(log.restarts)}
    counts |= Counter(event.event.replace("_", " ") for event in bad)
    rows = [("events", ", ".join(_counted(count, noun) for noun, count in counts.items()))]
    if earlier := len(bad[:-MOST_EVENTS]):
        rows.append(("", f"{earlier:,} earlier are in {log.run / EVENTS_FILE}"))
    texts = ("{} {} at {}: {}".format(*event.cells()) for event in bad[-MOST_EVENTS:])
    return rows + [("", textwrap.shorten(text, 240)) for text in texts]


def _training_loss(log: RunLog) -> str:
    losses = log.training["loss"]
    last = f"{losses[-1]:.4f}" if np.isfinite(losses[-1]) else "not finite"
    recent = _finite(losses[-max(len(losses) // 10, 1) :])
    return f"{last}; {recent.mean():.4f} over the last tenth" if len(recent) > 1 else last


def _validation(log: RunLog) -> list[tuple[str, str]]:
    lines = log.validation
    if not len(lines):
        return []
    losses, steps = lines["val_loss"], lines["step"]
    text = f"{losses[-1]:.4f} at step {steps[-1]:,.0f}"
    if np.isfinite(bits := lines["val_bits_per_byte"][-1]):
        text += f", ppl {lines['val_perplexity'][-1]:.5g}, {bits:.3f} bits/byte"
    rows = [("validation", text)]
    # A stage with other documents, or other rows of them, has another scale.
    sizes = np.nan_to_num(lines["val_tokens"])
    losses = np.where(sizes == sizes[-1], losses, np.nan)
    if steps[0] == 0 < steps[-1] and np.isfinite(losses[0]):
        rows.append(("", f"{losses[0]:.4f} at step 0, before training"))
    losses[steps == 0] = np.nan
    if np.isfinite(losses).any() and (best := np.nanargmin(losses)) != len(losses) - 1:
        rows.append(("", f"lowest {losses[best]:.4f}, at step {steps[best]:,.0f}"))
    for name in lines.names_under("val_sources"):
        first, last = lines["val_sources", name, "loss"][[0, -1]]
        before = f", from {first:.4f}" * bool(steps[0] == 0 < steps[-1] and np.isfinite(first))
        if np.isfinite(last):
            rows.append(("", f"{last:.4f} on {name}{before}"))
    return rows


def _tasks(log: RunLog) -> list[tuple[str, str]]:
    """A row for each of validation.tasks, with its latest scores and any at step 0."""
    found: dict[tuple[str, int], list[str]] = {}
    for (task, metric), by_step in log.tasks.items():
        step, value = max(by_step.items())
        before = f" (from {by_step[0]:#.4g})" if step and 0 in by_step else ""
        found.setdefault((task, step), []).append(f"{metric} {value:#.4g}{before}")
    return [
        ("task", f"{task} at step {step:,}: {', '.join(scores)}")
        for (task, step), scores in found.items()
    ]


def _experts(log: RunLog) -> str:
    load, idle = (log.training[key][-1] for key in ("expert_load", "idle_experts"))
    text = f"the busiest has {load:.2f} times the mean load, and {idle:.0%} are idle"
    return text if np.isfinite(load) else ""


def _speed(log: RunLog) -> str:
    speed, mfu, memory = (
        _finite(log.training[key]) for key in ("tokens_per_s", "mfu", "memory_gib")
    )
    parts = [
        f"{short_count(float(np.median(speed)))} tokens/s (median)" if len(speed) else "",
        f"mfu {np.median(mfu):.0%}" if len(mfu) else "",
        f"peak {memory.max():.1f} GiB" if len(memory) else "",
    ]
    return ", ".join(part for part in parts if part)


def _mix(log: RunLog) -> str:
    totals = {name: tokens.sum() for name, tokens in log.mix.items()}
    whole = sum(totals.values()) or 1
    return ", ".join(f"{100 * total / whole:.3g}% {name}" for name, total in totals.items())


def _compare(logs: Sequence[RunLog]) -> str:
    if not (lines := difference_lines(logs)):
        return "No setting is known to differ."
    return "\n  ".join([f"{lines[0]}:", *lines[1:]])


def _finite(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values)]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
