"""The lines that tell how a run is going."""

from typing import Any

from flame.metrics.report import Score, ValidationReport

# With the time that the log puts before it, a line fits 80 columns.
WIDTH = 70


def progress_line(values: dict[str, Any], last_step: int, seconds_left: float | None) -> str:
    loss = values["loss"]
    fields = {
        "step": f"step {values['step']:>{len(str(last_step))}}/{last_step}",
        "loss": f"loss {loss:.4f}" if loss < 1e3 else f"loss {loss:.1e}",
        "norm": f"norm {values['grad_norm']:.3g}",
        "speed": f"{short_count(values['tokens_per_s'])} tok/s",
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


def validation_lines(report: ValidationReport) -> list[str]:
    lines = [f"step {report.step} validation: {_score(Score.pooled(report.scores.values()))}"]
    if len(report.scores) > 1:
        lines += [f"  {name}: {_score(score)}" for name, score in report.scores.items()]
    return lines


def _score(score: Score) -> str:
    values = score.values()
    text = f"loss {values['loss']:.4f}"
    if "perplexity" in values:
        text += f"  ppl {values['perplexity']:.4g}  {values['bits_per_byte']:.3f} bits/byte"
    return text


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"


def short_count(value: float) -> str:
    for unit, size in (("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if value >= size * 0.9995:
            return f"{value / size:.3g}{unit}"
    return f"{value:.3g}"
