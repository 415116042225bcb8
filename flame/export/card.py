"""The model card: what a model was trained on, how, and how far it got."""

import hashlib
import json
import re
import shutil
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from flame.config.keys import KEYS
from flame.export.publish import read_record
from flame.metrics.lines import METRICS_FILE, last_line_with

CARD = "README.md"
# The sections that decide what a model learns.
_RECIPE = (
    "model",
    "vision",
    "video",
    "lora",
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
_SEAL = "<!-- Written by flame ({}). Once edited, this file is kept as it is. -->\n"


def write_card(staging: Path, output: Path, run: Path, step: int | None) -> None:
    """Write the card into `staging`, unless the user's own words are in `output` already."""
    present, card = output / CARD, staging / CARD
    card.unlink(missing_ok=True)
    if not present.exists() or _is_untouched(present):
        card.write_text(_sealed(_card(run, step, staging)), encoding="utf-8")
    elif CARD in read_record(output).get("files", ()):
        shutil.copyfile(present, card)  # The last export's files are all replaced.


def _card(run: Path, step: int | None, staging: Path) -> str:
    job = _read_job(run)
    training = last_line_with("loss", run / METRICS_FILE, step)
    validation = last_line_with("val_loss", run / METRICS_FILE, step)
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
    library = next((name for file, name in _LIBRARIES if (staging / file).exists()), "diffusers")
    name = re.sub(r"([\\`*_<>\[\]#|])", r"\\\1", " ".join(run.resolve().name.split()))
    parts = [
        f"---\nlibrary_name: {library}\ntags:\n- flame\n---",
        f"# {name}",
        "Exported by flame.",
    ]
    if rows := [f"| {label} | {value} |" for label, value in facts.items() if value]:
        parts.append("\n".join(["| Result | Value |", "|---|---|", *rows]))
    if recipe := _recipe(job):
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", recipe))])
        parts += ["## Recipe", "Other keys have their defaults.", f"{fence}toml\n{recipe}{fence}"]
    return "\n\n".join(parts) + "\n\n"


def _fact(line: dict[str, Any], key: str, spec: str, step: int | None) -> str | None:
    if line.get(key) is None:
        return None
    return format(line[key], spec) + ("" if line["step"] == step else f" at step {line['step']:,}")


def _read_job(run: Path) -> dict[str, Any]:
    path = run / "job.toml"
    return tomli.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}


def _recipe(job: dict[str, Any]) -> str:
    has_text_rows = job.get("job", {}).get("task") != "flow_matching"
    essential = _ESSENTIAL if has_text_rows else _ESSENTIAL - {"training.seq_len"}

    def is_told(name: str, value: Any) -> bool:
        is_default = name in KEYS and json.dumps(KEYS[name].default) == json.dumps(value)
        return name in essential or not is_default

    sections = {
        section: {k: v for k, v in job.get(section, {}).items() if is_told(f"{section}.{k}", v)}
        for section in _RECIPE
    }
    return tomli_w.dumps({section: keys for section, keys in sections.items() if keys})


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:12])


def _is_untouched(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    return text == _sealed(text.rpartition("<!--")[0])
