"""Saving and loading a run's checkpoints, on all ranks together."""

import json
import logging
import shutil
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from flame.checkpoint import folder as folders
from flame.checkpoint.frozen import is_adapter
from flame.checkpoint.manifest import (
    MODEL,
    RUN,
    STATE,
    DamagedCheckpoint,
    FileRecord,
    collect_run_files,
    has_manifest,
)
from flame.checkpoint.matching import is_of_mtp, part_keys, require_same_shapes, weight_keys
from flame.checkpoint.ranks import Ranks, explain
from flame.checkpoint.reading import StoredTensors, verify
from flame.checkpoint.start import IsEdited, Start, choose_start
from flame.checkpoint.store import Location, locate, store_of
from flame.checkpoint.writing import (
    Draft,
    Shards,
    Stager,
    Tensors,
    WritePlan,
    plan_writes,
    write_step,
)
from flame.config.outputs import CheckpointConfig
from flame.errors import FlameError, UserError
from flame.files import free_name
from flame.run_folder import METRICS_FILE

logger = logging.getLogger(__name__)

# In the run folder: where each rank makes a file before it uploads it.
UPLOADS = ".uploads"


class Checkpointer:
    """Finds, loads and saves the checkpoints of one run.

    All ranks call each method together, unless it says otherwise, and all raise the same error.
    `tensors` is `{"model": {name: tensor}, "optimizer": {name: tensor}}`, the latter optional.
    Each rank gives the tensors that it holds, plain or DTensor. Rank 0 calls `may_write` before it
    begins a step and before it commits one, and that raises if it must not.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        run_folder: Path,
        group: dist.ProcessGroup,
        *,
        may_write: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.folder = locate(config.folder, run_folder)
        self._may_write = may_write
        self._run_folder = run_folder
        self._ranks = self._writers = Ranks(group)
        self._stager: Stager | None = None
        self._plan: tuple[list[Any], WritePlan] | None = None
        self._thread: threading.Thread | None = None
        self._failure: FlameError | None = None
        self._saved_at = time.monotonic()
        self._stage_ends: Collection[int] = ()
        self._is_spared: Callable[[int], bool] = self.is_milestone
        self._reachable: Collection[int] = ()
        if config.async_mode != "disabled":
            self._writers = Ranks(group, tag=1)
            self._stager = Stager(pinned=config.async_mode == "async_with_pinned_mem")
        if config.async_mode == "async_with_pinned_mem" and not torch.cuda.is_available():
            logger.info("Without a GPU, checkpoint.async_mode async_with_pinned_mem is async.")

    def begin_stage(self, config: CheckpointConfig, stage_ends: Collection[int]) -> None:
        """Switch to a stage's settings, and drop the write plan. A rank may call this alone."""
        self.config, self._stage_ends, self._plan = config, stage_ends, None
        if self._stager:
            self._stager.shards.clear()

    def is_milestone(self, step: int) -> bool:
        """Whether a step is always saved, and never pruned. A rank may ask alone."""
        every = self.config.keep_every
        return step in self._stage_ends or (every > 0 and step % every == 0)

    def find_start(self, is_edited: IsEdited = lambda latest: False) -> Start | None:
        """The checkpoint that `choose_start` picks, with its checksums verified.

        Damaged ones after it are set aside. None for a fresh start.
        """
        ranks, listing, damaged = self._ranks, f"list {self.folder}", dict[Location, str]()
        is_off = not self.config.enable_checkpoint
        if is_off and ranks.on_first(listing, lambda: folders.list_entries(self.folder)):
            logger.warning("checkpoint.enable_checkpoint is off, so %s is not read.", self.folder)
        choose = partial(choose_start, self.config, self.folder, is_edited, damaged)
        while (start := ranks.on_first(listing, choose)) is not None:
            try:
                if ranks.on_first(listing, partial(has_manifest, start.path)):
                    verify(start.path, ranks, None if start.state else {MODEL})
            except DamagedCheckpoint as error:
                if not start.is_latest:
                    raise UserError(f"{error} Restore it, or start from another step.") from None
                damaged[start.path] = str(error)
                continue
            for path, report in start.damaged.items():
                move = partial(folders.set_aside, path, folders.DAMAGED)
                moved = ranks.on_first(f"set aside {path}", move)
                logger.warning("%s It is kept as %s; step %d is used.", report, moved, start.step)
            for notice in start.notices:
                logger.warning("%s", notice)
            return start
        return None

    def load(self, start: Start, tensors: Tensors, growable: Collection[str] = ()) -> None:
        """Fill `tensors` in place.

        The weights named in `growable` may be stored with fewer rows. The new rows begin at the
        mean of the old, which barely changes what the model predicts. Those of an adapter, and of
        the optimizer's state, keep the values that they have.
        """
        doing = f"load {start.path}"
        opened: list[StoredTensors] = []

        def local_shapes() -> dict[str, dict[str, tuple[int, ...]]]:
            opened.append(StoredTensors(start.path))
            return {part: {n: tuple(t.shape) for n, t in tensors[part].items()} for part in tensors}

        def match(held: list[Any]) -> dict[str, dict[str, str]]:
            stored, keys = opened[0], {}
            grown = {name for _, names in held for name in names}
            for part in tensors:
                wanted = {name: shape for shapes, _ in held for name, shape in shapes[part].items()}
                if part == MODEL:
                    # A branch may leave out its parent's layers for multi-token prediction.
                    found = weight_keys(stored, wanted).items()
                    keys[part] = {n: k for n, k in found if n in wanted or not is_of_mtp(n)}
                else:  # State that nothing asks for, such as that of a frozen weight, is left.
                    keys[part] = {n: k for n, k in part_keys(stored, part).items() if n in wanted}
                may_grow = {n for n in wanted if n in grown or n.rpartition(".")[0] in grown}
                require_same_shapes(stored, keys[part], wanted, may_grow)
            return keys

        keys = self._ranks.reduce(doing, lambda: (local_shapes(), list(growable)), match)
        targets = {keys[part][name]: t for part in tensors for name, t in tensors[part].items()}

        def read() -> None:
            for name in filterfalse(is_adapter, tensors.get(MODEL, ())):
                opened[0].fill_with_mean(keys[MODEL][name], tensors[MODEL][name])
            opened[0].read_into(targets)

        self._ranks.on_each(doing, read)
        if start.own:
            self._ranks.on_first(f"rewind {self.folder}", lambda: self.shelve_after(start.step))
        self._saved_at = time.monotonic()

    def is_due(self, step: int) -> bool:
        """Whether checkpoint.interval asks for a save at `step`.

        A rank may call this alone. An interval in seconds goes by that rank's own clock.
        """
        if not self.config.enable_checkpoint:
            return False
        if self.config.interval_type == "seconds":
            return time.monotonic() - self._saved_at >= self.config.interval
        return step % self.config.interval == 0

    def save(
        self,
        step: int,
        tensors: Tensors,
        state: dict[str, Any] | None,
        is_kept: Callable[[int], bool] = lambda step: False,
        reachable: Collection[int] = (),
    ) -> None:
        """Save a step. In the async modes this returns once the tensors are copied.

        Without `state`, the step holds weights to start a run from, or to export. Pruning spares
        the milestones, the steps that `is_kept` names, and the last one up to each of `reachable`.
        """
        self.close()
        self._is_spared = lambda each: self.is_milestone(each) or is_kept(each)
        self._reachable = reachable
        # Serialised now, because the caller's state moves on during a background save.
        state_json = None if state is None or self._ranks.rank else json.dumps(state)
        plan = self._plan_for(tensors)
        if (stager := self._stager) is None:
            self._write(step, plan, plan.shards(tensors), state_json)
        else:
            self._ranks.on_each(f"copy step {step}", lambda: stager.stage(plan.shards(tensors)))
            # A daemon, so that a process whose peers have died does not wait for them to exit.
            self._thread = threading.Thread(
                target=self._write_staged, args=(step, plan, stager, state_json), daemon=True
            )
            self._thread.start()
        self._saved_at = time.monotonic()

    def check(self) -> None:
        """Raise if a background save has failed. This is cheap, and a rank may call it alone."""
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Wait for a background save, and raise if it failed. Saving may go on afterwards."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        self.check()

    def _plan_for(self, tensors: Tensors) -> WritePlan:
        """The write plan. Making one gathers a record of every shard, so it is reused."""
        layout = [
            (part, name, tensor.shape, tensor.dtype, getattr(tensor, "placements", None))
            for part in tensors
            for name, tensor in tensors[part].items()
        ]
        unchanged = self._plan is not None and self._plan[0] == layout
        if not self._ranks.reduce("plan the checkpoint", lambda: unchanged, all) or not self._plan:
            self._plan = layout, plan_writes(tensors, self._ranks)
        return self._plan[1]

    def _write_staged(self, step: int, plan: WritePlan, stager: Stager, state: str | None) -> None:
        try:
            stager.wait()
            self._write(step, plan, stager.shards, state)
        except Exception as error:
            self._failure = explain(error, f"save step {step} in {self.folder}")

    def _write(self, step: int, plan: WritePlan, shards: Shards, state_json: str | None) -> None:
        began = time.monotonic()

        def begin() -> str:
            self._may_write()
            return folders.begin(self.folder, step).name

        def finish(records: list[FileRecord]) -> Location:
            if state_json is not None:
                records.append(draft.write(STATE, "state", state_json.encode()))
                files = {} if draft.local == draft.path else collect_run_files(self._run_folder)
                records += [draft.write(name, RUN, content) for name, content in files.items()]
            self._may_write()
            draft.seal(records)
            path = folders.commit(draft.path, step)
            keep = self.config.keep_latest_k
            folders.prune(self.folder, step, keep, self._is_spared, self._reachable)
            return path

        path = self.folder / self._writers.on_first(f"save step {step} in {self.folder}", begin)
        uploads = self._run_folder / UPLOADS / str(self._writers.rank)
        draft = Draft(step, path, path if isinstance(path, Path) else uploads)
        try:
            path = write_step(draft, plan, shards, self._writers, finish)
        finally:
            shutil.rmtree(uploads, ignore_errors=True)
        logger.info("Saved %s in %.1f s.", path, time.monotonic() - began)

    def shelve_after(self, step: int) -> None:
        """On rank 0 alone: move the steps after `step` to superseded/, where no restart looks."""
        self._may_write()
        store_of(self.folder).remove_leftovers(self.folder)
        later = [entry for entry in folders.own_entries(self.folder) if entry.step > step]
        if not later:
            return
        shelf = self.folder / folders.SUPERSEDED
        # On an object store the steps hold their own metrics.
        if isinstance(shelf, Path) and (metrics := self._run_folder / METRICS_FILE).exists():
            shelf.mkdir(exist_ok=True)
            shutil.copyfile(metrics, free_name(shelf, metrics.stem, metrics.suffix))
        # The latest goes last: a kill in between leaves a run that resumes where it was.
        for entry in later:
            folders.set_aside(entry.path, folders.SUPERSEDED)
        logger.warning("The checkpoints after step %d are now kept in %s.", step, shelf)
