"""The progress line."""

from typing import Any

# With the time that the log puts before it, a line fits 80 columns.
WIDTH = 70


def progress_line(values: dict[str, Any], last_step: int, seconds_left: float | None) -> str:
    loss = values["loss"]
    fields = {
        "step": f"step {values['step']:>{len(str(last_step))}}/{last_step}",
        "loss": f"loss {loss:.4f}" if loss < 1e3 else f"loss {loss:.1e}",
        "norm": f"norm {values['grad_norm']:.3g}",
        "speed": f"{_count(values['tokens_per_s'])} tok/s",
        "mfu": "" if values["mfu"] is None else f"mfu {values['mfu']:.0%}",
        "memory": f"{values['memory_gib']:.1f}GiB",
        "eta": "" if seconds_left is None else f"eta {duration(seconds_left)}",
    }
    # What does not fit is still in metrics.jsonl.
    for separator, dropped in (("  ", ()), (" ", ()), (" ", ("norm",)), (" ", ("norm", "mfu"))):
        line = separator.join(text for key, text in fields.items() if text and key not in dropped)
        if len(line) <= WIDTH:
            break
    return line


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def _count(value: float) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{unit}"
    return f"{value:.3g}"
