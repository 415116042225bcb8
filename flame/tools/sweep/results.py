"""A sweep's results: the ranking and what follows from it, sweep.csv and sweep.png."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flame.errors import FlameError
from flame.files import write_text_atomically
from flame.redaction import redact
from flame.run_folder import is_own_picture, move_aside
from flame.tools.results.ranking import Setting, describe_ranking, rank, require_same_documents
from flame.tools.results.report import write_figure
from flame.tools.results.run_log import read_run_log
from flame.tools.sweep.ablation import Effect, describe_effects, effects
from flame.tools.sweep.axes import Values, spelt
from flame.tools.sweep.folder import status_of
from flame.tools.sweep.picture import draw
from flame.tools.sweep.tuning import describe_axis, numeric_axes

TABLE, PICTURE = "sweep.csv", "sweep.png"
_COLUMNS = "standard_error,seeds,diverged,unfinished,parameters,tokens,flops,val_losses"
_ABLATION_COLUMNS = ("difference", "difference_error", "difference_margin")


def report(runs: Mapping[Path, Values], folder: Path, output: Path | None = None) -> Iterator[str]:
    """Yield the results as text, and write the table and the picture into the sweep's `folder`.

    With `output`, only the picture is written, and to that file.
    """
    groups: dict[tuple[tuple[str, str], ...], list[Path]] = {}
    for run, values in runs.items():
        groups.setdefault(tuple(values.items()), []).append(run)
    settings = [_setting(dict(values), group) for values, group in groups.items()]
    require_same_documents([log for setting in settings for log in setting.runs])
    ranked = rank(settings)
    axes, changes = numeric_axes(ranked), effects(ranked)
    blocks = [describe_ranking(ranked, with_verdict=not changes), *map(describe_axis, axes)]
    yield "\n\n".join(filter(None, [*blocks, describe_effects(changes) if changes else ""])) + "\n"
    written = []
    if output is None:
        _write_table(folder, _table(ranked, changes))
        written.append(f"the table is in {folder / TABLE}")
    if any(setting.losses for setting in ranked):
        write_figure(draw(ranked, axes, changes), output or folder / PICTURE)
        written.append(f"the picture {'in' if written else 'is in'} {output or folder / PICTURE}")
    sentence = ", and ".join(written) or "no run has finished, so there is no picture yet"
    yield f"{sentence[0].upper()}{sentence[1:]}."


def _setting(values: Values, runs: list[Path]) -> Setting:
    name, statuses = spelt(values), list(map(status_of, runs))
    logs = [read_run_log(run) for run, each in zip(runs, statuses, strict=True) if each == "done"]
    # A run can also end well with weights that give no finite loss.
    diverged = statuses.count("diverged") + len(logs) - len(Setting(name, logs).losses)
    return Setting(name, logs, diverged, statuses.count("unfinished"), values=values)


def _is_own_table(path: Path) -> bool:
    return _COLUMNS.encode() in path.read_bytes()


def _write_table(folder: Path, text: str) -> None:
    tests = {folder / TABLE: _is_own_table, folder / PICTURE: is_own_picture}
    try:
        foreign = [path for path, is_own in tests.items() if path.exists() and not is_own(path)]
        move_aside(folder, foreign, "Files that flame did not write were")
        write_text_atomically(folder / TABLE, text)
    except OSError as error:
        raise FlameError(
            f"Cannot write {folder / TABLE}: {error.strerror}. With --output, flame report "
            "writes the picture elsewhere, and no table."
        ) from None


def _table(ranked: Sequence[Setting], changes: Sequence[Effect]) -> str:
    keys = list(dict.fromkeys(key for each in ranked for key in each.values))
    moved = {id(each.changed): (each.mean, each.error, each.margin) for each in changes}
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    more = _ABLATION_COLUMNS if changes else ()
    writer.writerow(["rank", *map(_as_text, keys), ranked[0].measure, *_COLUMNS.split(","), *more])
    for place, each in enumerate(ranked, 1):
        row: list[Any] = [place, *(_as_text(each.values.get(key, "")) for key in keys)]
        row += [each.mean, each.error, len(each.losses), each.diverged, each.unfinished]
        row += [each.parameters, each.per_run("tokens"), each.per_run("flops")]
        row += [" ".join(map(str, each.losses)), *moved.get(id(each), [None] * len(more))]
        writer.writerow(row)
    return text.getvalue()


def _as_text(value: str) -> str:
    """Return a cell without secrets, and escaped if a spreadsheet would take it for a formula."""
    is_formula = value.startswith(tuple("=+-@")) and not re.fullmatch(r"[-+][\d.e+-]+", value)
    return "'" * is_formula + redact(value)
