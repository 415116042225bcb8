"""The model card: what a model was trained on, how, and how far it got."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from itertools import groupby, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import tomli_w

from flame.checkpoint.history import INITIAL_PATH, ORIGIN_KEYS, History, Stretch, changed_keys
from flame.config.distill import TEACHER
from flame.config.keys import CHAT_TEMPLATE, KEYS, TASK_OF_SECTION
from flame.config.task_schema import schemas
from flame.data.sources.spec import PIPE_PREFIX, file_format, is_pipe, is_url, local_path
from flame.export.source import ExportSource
from flame.metrics.lines import last_line_with
from flame.models.assets import BASE_MODELS
from flame.run_folder import EXPORT_RECORD, METRICS_FILE, read_record

CARD = "README.md"
# The sections that decide what a model learns.
_RECIPE = (
    "model",
    *TASK_OF_SECTION,
    "lora",
    "distill",
    "optimizer",
    "lr_scheduler",
    "training",
    "validation",
    "float8",
)
_LIBRARIES = (("adapter_config.json", "peft"), ("config.json", "transformers"))
# Stated even where they have their defaults.
_ESSENTIAL = {
    "optimizer.name",
    "optimizer.lr",
    "training.seq_len",
    "training.steps",
    "training.seed",
}
_DATA_KEYS = ("dataset", "data_dir", "data_files")
_SEAL = "<!-- Written by flame ({}). Once edited, this file is kept as it is. -->\n"


def write_card(
    staging: Path,
    output: Path,
    source: ExportSource,
    assets: Path | None,
    averaged_with: Sequence[int] = (),
) -> None:
    """Write the card into `staging`, unless the user's own words are in `output` already."""
    present, card = output / CARD, staging / CARD
    card.unlink(missing_ok=True)
    if not present.exists() or _is_untouched(present):
        card.write_text(_sealed(_card(source, assets, staging, averaged_with)), encoding="utf-8")
    elif CARD in read_record(output / EXPORT_RECORD).get("files", ()):
        shutil.copyfile(present, card)  # The last export's files are all replaced.


def _card(
    source: ExportSource, assets: Path | None, staging: Path, averaged_with: Sequence[int]
) -> str:
    job, step, history = source.recipe, source.step, source.history
    training = last_line_with("loss", source.home / METRICS_FILE, step)
    validation = last_line_with("val_loss", source.home / METRICS_FILE, step)
    if source.is_set_aside:
        training, validation = {"step": step, "tokens": source.state.get("tokens")}, {}
    latest = max(training, validation, key=lambda line: line.get("step", 0))
    steps = job.get("training", {}).get("steps")
    facts = {
        "Step": step and f"{step:,}" + (f" of {steps:,}" if steps else ""),
        "Tokens": _fact(latest, "tokens", ",", step),
        "Training loss": _fact(training, "loss", ".4f", step),
        "Validation loss": _fact(validation, "val_loss", ".4f", step),
        "Validation perplexity": _fact(validation, "val_perplexity", ".2f", step),
        "Validation bits per byte": _fact(validation, "val_bits_per_byte", ".4f", step),
    }
    if averaged_with:  # No loss has been measured of the mean.
        facts = {"Mean of steps": ", ".join(map(str, [*averaged_with, step]))}
    elif stages := dict.fromkeys(each.stage for each in history.stretches if each.stage):
        facts["Stages"] = ", ".join(stages)
    if parent := history.origin.names.get(INITIAL_PATH):
        facts["Began from"] = _plain(PurePosixPath(parent).name) + " of another run"
    facts["Distilled from"] = _teachers(history)
    library = next((name for file, name in _LIBRARIES if (staging / file).exists()), "diffusers")
    name = _plain(source.run.resolve().name)
    has_bases = assets is not None and (assets / BASE_MODELS).is_file()
    bases = Path(assets or "", BASE_MODELS).read_text("utf-8").split() if has_bases else []
    lineage = f"base_model: {json.dumps(bases if bases[1:] else bases[0])}\n" if bases else ""
    parts = [
        f"---\nlibrary_name: {library}\n{lineage}tags:\n- flame\n---",
        f"# {name}",
        "Exported by flame.",
    ]
    if rows := [f"| {label} | {value} |" for label, value in facts.items() if value]:
        parts.append("\n".join(["| Result | Value |", "|---|---|", *rows]))
    if recipe := _recipe(_with_true_base(job, history)):
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", recipe))])
        note = "Other keys have their defaults. Local files are given by their names alone."
        note += " These are the last step's." * bool(history.stretches[1:])
        parts += ["## Recipe", note, f"{fence}toml\n{recipe}{fence}"]
    if changes := [row for pair in pairwise(history.stretches) if (row := _change_row(*pair))]:
        parts += ["## Changes", "\n".join(["| From step | Change |", "|---|---|", *changes])]
    return "\n\n".join(parts) + "\n\n"


def _plain(text: str) -> str:
    """The text on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*_<>\[\]#|])", r"\\\1", " ".join(text.split()))


def _teachers(history: History) -> str:
    """Each teacher's name, with the steps that it taught."""
    taught = []
    for teacher, alike in groupby(history.stretches, lambda stretch: stretch.teacher):
        stretches = list(alike)
        first, last = stretches[0], stretches[-1]
        if teacher:
            name = _plain(_public(TEACHER, first.settings[TEACHER]))
            taught.append(f"{name}, in steps {first.start + 1:,} to {last.end:,}")
    return "; ".join(taught)


def _with_true_base(job: dict[str, Any], history: History) -> dict[str, Any]:
    """Return `job` naming the base model of its first start, or none if that was a checkpoint."""
    names, job = history.origin.names, dict(job)
    for key in ORIGIN_KEYS if history.stretches else ():
        section, _, field = key.partition(".")
        base = None if INITIAL_PATH in names else names.get(key)
        job[section] = job.get(section, {}) | {field: base}
    return job


def _change_row(before: Stretch, after: Stretch) -> str | None:
    """The table's row for what changed between two stretches of steps, if anything did."""

    def spelt(key: str, stretch: Stretch) -> str:
        return json.dumps(_public(key, stretch.settings[key]), ensure_ascii=False)

    changes = [f"stage {after.stage}"] if after.stage and after.stage != before.stage else []
    for key in changed_keys(before.settings, after.settings):
        old, new = spelt(key, before), spelt(key, after)
        if old != new:
            changes.append(key if key == CHAT_TEMPLATE else f"{key} from {old} to {new}")
        elif _is_other_data(key, before, after):
            changes.append(f"{key} to other data, also named {new}")
    if after.schedule_start == before.schedule_start and after.schedule_end != before.schedule_end:
        changes.append(
            f"the schedule's end from step {before.schedule_end} to {after.schedule_end}"
        )
    changes += [f"a fresh {part}" for part in after.afresh]
    return f"| {after.start + 1:,} | {_plain('; '.join(changes))} |" if changes else None


def _is_other_data(key: str, before: Stretch, after: Stretch) -> bool:
    """Whether a key that has changed names other sources, and not the same ones moved."""
    is_reordered = sorted(map(str, before.settings[key])) == sorted(map(str, after.settings[key]))
    return is_reordered or sorted(before.sources) != sorted(after.sources)


def _fact(line: dict[str, Any], key: str, spec: str, step: int | None) -> str | None:
    if line.get(key) is None:
        return None
    return format(line[key], spec) + ("" if line["step"] == step else f" at step {line['step']:,}")


def _recipe(job: dict[str, Any]) -> str:
    """The keys that shaped the model and are not at their defaults, as TOML."""
    task = schemas().get(job.get("job", {}).get("task"))
    has_text_rows = task is None or "row_length" in task.features
    essential = _ESSENTIAL if has_text_rows else _ESSENTIAL - {"training.seq_len"}

    def is_told(name: str, value: Any) -> bool:
        is_default = name in KEYS and json.dumps(KEYS[name].default) == json.dumps(value)
        is_idle = value is None or name == "training.stop_at_step"
        return not is_idle and (name in essential or not is_default)

    sections = {
        section: {
            field: _public(f"{section}.{field}", value)
            for field, value in job.get(section, {}).items()
            if is_told(f"{section}.{field}", value)
        }
        for section in _RECIPE
    }
    return tomli_w.dumps({section: keys for section, keys in sections.items() if keys})


def _public(name: str, value: Any) -> Any:
    """A setting's value without this machine's folders, which tell of its users and projects."""
    if isinstance(value, list):
        return [_public(name, "" if entry is None else entry) for entry in value]
    is_path = name.endswith(_DATA_KEYS) or (name in KEYS and KEYS[name].rules.local_path)
    if not is_path or not isinstance(value, str) or is_url(value):
        return value
    if is_pipe(value):
        return f"{PIPE_PREFIX}..."
    kind, entry = re.fullmatch(r"(list:|tiktoken:plain:|tiktoken:|)(.*)", value, re.DOTALL).groups()  # type: ignore[union-attr]
    path = local_path(entry)
    is_local = path.startswith(("/", ".")) or os.path.exists(path.partition("/")[0])
    is_no_hub_id = path.count("/") > 1 or kind or file_format(path)
    if not is_url(entry) and (is_local or (is_no_hub_id and ".data_" not in name)):
        return kind + os.path.basename(path.rstrip("/"))
    return value


def _sealed(text: str) -> str:
    """The card with a hash of itself, by which a later export knows that nobody has edited it."""
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:12])


def _is_untouched(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _sealed(text.rpartition("<!--")[0])
