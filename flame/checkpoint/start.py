"""Choosing the checkpoint that a run starts from."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from flame.checkpoint.dcp_metadata import METADATA
from flame.checkpoint.folder import DAMAGED, Entry, list_entries, set_aside
from flame.checkpoint.manifest import (
    MODEL,
    OPTIMIZER,
    DamagedCheckpoint,
    FileRecord,
    Manifest,
    find_damage,
    has_manifest,
    read_manifest,
    read_state,
)
from flame.checkpoint.ranks import Ranks
from flame.checkpoint.store import Location, locate, store_of
from flame.checkpoint.url import Url
from flame.config.checkpoint import CheckpointConfig
from flame.data.threads import parallel_map
from flame.errors import FlameError, UserError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    path: Location
    step: int  # the steps already done: 0 where `state` is None
    state: dict[str, Any] | None  # None: only weights, to begin a run with
    has_optimizer: bool
    own: bool  # False for checkpoint.initial_load_path


def key_for_new_run(checkpoints: Location) -> str:
    """The key to change for a run that is not to find these checkpoints."""
    return "checkpoint.folder" if isinstance(checkpoints, Url) else "job.dump_folder"


def verify(path: Location, ranks: Ranks, parts: Collection[str] | None = None) -> Manifest:
    """Check the files of `parts` (all by default) against the manifest, a share on each rank."""
    doing = f"check {path}"
    manifest = ranks.on_first(doing, lambda: read_manifest(path))
    files = [file for file in manifest.files if parts is None or file.part in parts]
    share = sorted(files, key=lambda file: file.size)[ranks.rank :: ranks.size]

    def check(file: FileRecord) -> None:
        if damage := find_damage(path, file):
            raise DamagedCheckpoint(f"{path} is damaged: {damage}.")

    ranks.on_each(doing, lambda: parallel_map(check, share, store_of(path).READERS))
    return manifest


def find_start(config: CheckpointConfig, folder: Location, ranks: Ranks) -> Start | None:
    entries = ranks.on_first(f"list {folder}", lambda: list_entries(folder))
    if not config.enable_checkpoint:
        if config.load_step >= 0:
            raise UserError("checkpoint.load_step needs checkpoint.enable_checkpoint.")
        if entries:
            logger.warning("checkpoint.enable_checkpoint is off, so %s is not read.", folder)
        return _initial_start(config, ranks)
    if config.load_step >= 0:
        return _chosen_start(config.load_step, folder, entries, ranks)
    start = _latest_trained(folder, entries, ranks)
    if start is None and entries:
        if entries[-1].step == 0:
            start = _chosen_start(0, folder, entries, ranks)
        elif not ranks.on_first(f"list {folder}", lambda: _is_asked_for(config, entries)):
            raise _not_resumable(entries[-1].path)
    if start and config.initial_load_path:
        logger.info("The run has %s, so checkpoint.initial_load_path is not used.", start.path)
    return start or _initial_start(config, ranks)


def _is_asked_for(config: CheckpointConfig, entries: list[Entry]) -> bool:
    """A path to elsewhere may be left from the first start, and is no wish to lose these steps."""
    if not config.initial_load_path:
        return False
    path = locate(config.initial_load_path)
    return any(entry.step > 0 and path.resolve() == entry.path.resolve() for entry in entries)


def _latest_trained(folder: Location, entries: list[Entry], ranks: Ranks) -> Start | None:
    """The latest whole checkpoint after step 0. Damaged ones after it are set aside."""
    damaged: dict[Location, str] = {}
    for entry in reversed([entry for entry in entries if entry.own and entry.step > 0]):
        try:
            start = _own_start(entry, ranks)
        except DamagedCheckpoint as error:
            damaged[entry.path] = str(error)
            continue
        for path, report in damaged.items():
            moved = ranks.on_first(f"set aside {path}", partial(set_aside, path, DAMAGED))
            logger.warning("%s It is kept as %s; step %d is used.", report, moved, entry.step)
        for later in entries:
            if not later.own and later.step > entry.step:
                logger.warning("%s has no manifest, so it is not resumed from.", later.path)
        return start
    # Nothing is moved now, so that the same command works once the files are restored.
    shelved = ranks.on_first(f"list {folder}", lambda: list_entries(folder / DAMAGED))
    reports = [*damaged.values(), *(f"{entry.path} was set aside as damaged." for entry in shelved)]
    if reports:
        raise FlameError(
            "\n  ".join([f"No checkpoint in {folder} is whole:", *reports])
            + "\nRestore one. To start afresh, move that folder or use another "
            + f"{key_for_new_run(folder)}."
        )
    return None


def _chosen_start(step: int, folder: Location, entries: list[Entry], ranks: Ranks) -> Start:
    found = [entry for entry in entries if entry.step == step]
    if not found:
        steps = ", ".join(str(step) for step in sorted({entry.step for entry in entries}))
        raise UserError(
            f"checkpoint.load_step is {step}, but {folder} has no such step (it has: "
            f"{steps or 'none'}). Choose one that it has, or -1 for the latest."
        )
    entry = max(found, key=lambda entry: (entry.own, entry.version))
    if entry.own:
        try:
            return _own_start(entry, ranks)
        except DamagedCheckpoint as error:
            raise UserError(f"{error} Restore it, or start from another step.") from None
    if step > 0:
        raise _not_resumable(entry.path)
    logger.info("%s was written by another tool. The run starts from its weights.", entry.path)
    return Start(entry.path, 0, None, has_optimizer=False, own=True)


def _own_start(entry: Entry, ranks: Ranks) -> Start:
    manifest = verify(entry.path, ranks)
    if manifest.step != entry.step:
        raise UserError(
            f"{entry.path} holds step {manifest.step}. Give it its name back; to begin a new run "
            "from its weights, set checkpoint.initial_load_path to it."
        )
    start = _start(entry.path, manifest, ranks, own=True)
    if start.step != entry.step:
        raise UserError(
            f"{entry.path} holds only weights, so it cannot be resumed. To begin a run from them, "
            f"set checkpoint.initial_load_path to it, and change {key_for_new_run(entry.path)}."
        )
    return start


def _start(path: Location, manifest: Manifest, ranks: Ranks, own: bool) -> Start:
    state = ranks.on_first(f"read {path}", lambda: read_state(path))
    if state is None:
        return Start(path, 0, None, has_optimizer=False, own=own)
    return Start(path, manifest.step, state, OPTIMIZER in manifest.parts, own)


def _initial_start(config: CheckpointConfig, ranks: Ranks) -> Start | None:
    if not config.initial_load_path:
        return None
    path = locate(config.initial_load_path)
    ours = ranks.on_first(f"read {path}", lambda: _is_our_checkpoint(path))
    if config.initial_load_model_weights_only:
        if ours:
            verify(path, ranks, {MODEL})
        return Start(path, 0, None, has_optimizer=False, own=False)
    start = _start(path, verify(path, ranks), ranks, own=False) if ours else None
    if start is None or start.state is None:
        raise UserError(
            f"flame can take only weights from {path}, as it holds no state of a flame run. "
            "Set checkpoint.initial_load_model_weights_only to true."
        )
    return start


def _is_our_checkpoint(path: Location) -> bool:
    if has_manifest(path) or (path / METADATA).is_file():
        return has_manifest(path)
    if steps := list_entries(path) or list_entries(path / CheckpointConfig.folder):
        cure = f"Name one step, such as {steps[-1].path}."
    elif (path / "config.json").is_file():
        cure = "For a Hugging Face model, set model.pretrained."
    else:
        cure = "Name a folder such as RUN/checkpoint/step-500."
    fault = "is not a checkpoint" if path.exists() else "does not exist"
    raise UserError(f"checkpoint.initial_load_path {path} {fault}. {cure}")


def _not_resumable(path: Location) -> UserError:
    return UserError(
        f"{path} has no manifest: another tool wrote it, or the manifest was lost. flame cannot "
        "resume from it. To begin a new run from its weights, set checkpoint.initial_load_path to "
        f"it; to start afresh, use another {key_for_new_run(path)}."
    )
