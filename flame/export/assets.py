"""The model config and tokenizer that a run keeps, so that an export needs nothing else."""

import copy
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from flame.checkpoint.ranks import explain
from flame.files import sync_path

if TYPE_CHECKING:
    from transformers import PretrainedConfig

ASSETS = "assets"
CONFIG = "config.json"
TOKENIZER = "tokenizer"
_PREVIOUS = f".{ASSETS}.previous"


class Saveable(Protocol):
    def save(self, folder: Path) -> None: ...


def store_assets(run_folder: Path, config: "PretrainedConfig", tokenizer: Saveable | None) -> None:
    """Replace the run's assets: `find_assets` gives the old ones or the new, never a mixture."""
    from flame.export.code import store_code

    target, previous = run_folder / ASSETS, run_folder / _PREVIOUS
    partial = run_folder / f".{ASSETS}.partial"
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        config = copy.deepcopy(config)
        store_code(partial, config)
        config.save_pretrained(partial)
        if tokenizer is not None:
            (partial / TOKENIZER).mkdir()
            tokenizer.save(partial / TOKENIZER)
        for path in [*partial.rglob("*"), partial]:
            sync_path(path)
        if target.exists():
            shutil.rmtree(previous, ignore_errors=True)
            target.rename(previous)
        partial.rename(target)
        sync_path(run_folder)
        shutil.rmtree(previous, ignore_errors=True)
    except Exception as error:  # tokenizers reports a full disk as a bare Exception
        shutil.rmtree(partial, ignore_errors=True)
        raise explain(error, f"store the model config and tokenizer in {target}") from error


def find_assets(folder: Path) -> Path | None:
    candidates = (folder / ASSETS, folder / _PREVIOUS)
    return next((path for path in candidates if (path / CONFIG).is_file()), None)
