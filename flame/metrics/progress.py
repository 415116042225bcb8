"""The lines on the terminal that tell how a run is going."""

import logging
import math
import sys
import time
from typing import TYPE_CHECKING, Any

from flame.log import log_to_file, show_status, status_columns

if TYPE_CHECKING:  # It imports torch, which `flame sweep` and `flame report` do without.
    from flame.metrics.report import Score, ValidationReport

logger = logging.getLogger(__name__)

# With the time that the log puts before it, a line fits 80 columns.
WIDTH = 70
# On a terminal, about this many of a run's lines stay on the screen.
LINES_KEPT = 20
REDRAW_SECONDS = 0.2
BAR_CELLS = 8
# Further terms of the loss: their names in metrics.jsonl, and on the terminal.
TERMS = {"teacher_kl": "kl", "mtp_loss": "mtp"}


class ProgressDisplay:
    """A line for each logged step. On a terminal, most of them only pass through a live line."""

    def __init__(self, last_step: int) -> None:
        self._last_step = last_step
        self._values: dict[str, Any] | None = None
        self._kept_part = -1
        self._drawn_at = -math.inf

    def log(self, values: dict[str, Any], seconds_left: float | None, final: bool) -> None:
        self._values = values
        line = progress_line(values, self._last_step, seconds_left)
        part = values["step"] * LINES_KEPT // self._last_step
        if status_columns() is None or part > self._kept_part or final:
            logger.info("%s", line)
            self._kept_part = part
        else:
            log_to_file(logging.INFO, line)

    def tick(self, step: int, seconds_left: float | None) -> None:
        """Redraw, with the numbers of the last logged step."""
        if self._values is None or time.monotonic() - self._drawn_at < REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        if room := status_columns():
            values, width = self._values | {"step": step}, room - BAR_CELLS - 1
            line = progress_line(values, self._last_step, seconds_left, width)
            show_status(f"{progress_bar(step / self._last_step)} {line}")

    def close(self) -> None:
        show_status("")


def progress_bar(share: float) -> str:
    is_unicode = (sys.stderr.encoding or "").lower().startswith("utf")
    full, empty = "\u2588\u2591" if is_unicode else "#."
    return (full * int(share * BAR_CELLS)).ljust(BAR_CELLS, empty)


def progress_line(
    values: dict[str, Any], last_step: int, seconds_left: float | None, width: int = WIDTH
) -> str:
    """A step's line for the terminal, from its line in metrics.jsonl, in `width` columns."""
    loss = values["loss"]
    fields = {
        "step": f"step {values['step']:>{len(str(last_step))}}/{last_step}",
        "loss": f"loss {loss:.4f}" if loss < 1e3 else f"loss {loss:.1e}",
        **{name: f"{word} {values[name]:#.3g}" for name, word in TERMS.items() if name in values},
        "norm": f"norm {values['grad_norm']:.3g}",
        "speed": f"{short_count(values['tokens_per_s'])} tok/s",
        "mfu": "" if values["mfu"] is None else f"mfu {values['mfu']:.0%}",
        "memory": f"{values['memory_gib']:.1f}GiB",
        "eta": "" if seconds_left is None else f"eta {duration(seconds_left)}",
    }
    # What does not fit is still in metrics.jsonl.
    spare = ("norm", "mfu", "memory")
    for separator, dropped in (("  ", ()), *((" ", spare[:count]) for count in range(4))):
        line = separator.join(text for key, text in fields.items() if text and key not in dropped)
        if len(line) <= width:
            break
    return line


def validation_lines(report: "ValidationReport") -> list[str]:
    loss = f" {_score(report.pooled)}" if report.scores else ""
    lines = [f"step {report.step} validation:{loss}"]
    if len(report.scores) > 1:
        lines += [f"  {name}: {_score(score)}" for name, score in report.scores.items()]
    for task, metrics in report.tasks.items():
        lines.append(f"  {task}: " + "  ".join(f"{n} {v:#.4g}" for n, v in metrics.items()))
    return lines


def _score(score: "Score") -> str:
    values = score.values()
    text = f"loss {values['loss']:.4f}"
    if "perplexity" in values:
        text += f"  ppl {values['perplexity']:.5g}  {values['bits_per_byte']:.3f} bits/byte"
    return text


def duration(seconds: float) -> str:
    """A time in its two largest units, such as 2h05m."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def short_count(value: float) -> str:
    """A count to three digits, with a unit, such as 1.25M."""
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{unit}"
    return f"{value:.3g}"
