"""Writing a report's picture, when asked and when a run ends."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flame.errors import FlameError, UserError
from flame.run_folder import METRICS_FILE, REPORT_FILE, move_foreign_aside
from flame.tools.results.history import History, read_history

logger = logging.getLogger(__name__)

FORMATS = ("png", "svg", "pdf")


def write_picture(histories: Sequence[History], output: Path) -> None:
    from flame.tools.results.figure import draw

    write_figure(lambda: draw(histories), output)


def write_figure(draw: Callable[[], Any], output: Path) -> None:
    format = output.suffix.lower().removeprefix(".")
    if format not in FORMATS or output.is_dir():
        raise UserError(f"--output {output} must be a file that ends in .png, .svg or .pdf.")
    from flame.tools.results.figure import save_figure

    # A viewer that watches the file never sees half a picture.
    partial = output.with_name(f".{output.name}.{os.getpid()}.tmp")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                save_figure(draw(), file, format)
            partial.replace(output)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise FlameError(f"Cannot write {output}: {error.strerror}. Give --output.") from None


def report_on_itself(run: Path) -> None:
    """A run that has ended well must not fail over its picture."""
    metrics, output = run / METRICS_FILE, run / REPORT_FILE
    try:
        if not metrics.is_file() or not metrics.stat().st_size:
            return
        # What is newer may be a comparison that the user has made.
        if not output.is_file() or output.stat().st_mtime < metrics.stat().st_mtime:
            move_foreign_aside(run, [REPORT_FILE])
            write_picture([read_history(run)], output)
            logger.info("The curves are in %s.", output)
    except Exception as error:
        logger.warning("Could not draw %s: %s", output, error)
