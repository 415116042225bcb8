"""The checks that held-out data has not been trained on. They list files, and need no torch."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property
from typing import Any

from flame.checkpoint.history import INITIAL_PATH, History
from flame.checkpoint.manifest import read_state
from flame.checkpoint.store import Location, locate
from flame.config.data import PER_SOURCE_KEYS, DataConfig, ValidationConfig
from flame.config.schema import JobConfig
from flame.config.writing import by_dotted_key
from flame.data.plan.identity import Identity, has_sampled, may_have_had
from flame.data.sources.held_out import (
    Listings,
    StageData,
    as_named,
    is_remote,
    require_held_out,
    source_locations,
)
from flame.data.sources.listing import runs_commands
from flame.data.sources.retry import Retrier
from flame.data.sources.spec import SourceSpec, source_specs
from flame.data.sources.splits import some_names
from flame.data.sources.storage import Storage
from flame.engine.plan import RunPlan
from flame.engine.resume.fingerprints import fingerprint
from flame.engine.task_definition import definition_of
from flame.errors import FlameError, UserError

logger = logging.getLogger(__name__)

State = dict[str, Any]


def check_no_overlap(plan: RunPlan, with_remote: bool = True) -> None:
    """Refuse held-out files that the run trains on, or that its starting weights were trained on.

    A machine that only submits the job may not reach its remote data, and sets `with_remote` false.
    """
    listings, so_far = _listings(plan.left[0], with_remote), _so_far(plan)
    stages = [StageData.of(each.training, each.validation) for each in plan.left]
    warned_of = require_held_out(stages, listings, so_far)
    if plan.start is None:
        return
    past = _Past(plan.start.path, listings, with_remote)
    for held in dict.fromkeys(spec for stage in stages for spec in stage.held_out):
        was_scored = as_named(held) in map(as_named, so_far.held_out)
        if as_named(held) in warned_of or (was_scored and is_remote(held)):
            continue
        if files := past.trained_files(held):
            problem = _problem(held, plan.start.path, files)
            if not was_scored:
                raise UserError(f"{problem} Score other files.")
            logger.warning("%s Its score says nothing of unseen data.", problem)


def warn_of_trained_files(job: JobConfig, checkpoint: Location) -> list[str]:
    """Warn of the job's held-out files that `checkpoint` was trained on, and return them."""
    past, found = _Past(checkpoint, _listings(job, with_remote=True), with_remote=True), []
    for held in StageData.of(job.training, job.validation).held_out:
        if files := past.trained_files(held):
            problem = _problem(held, checkpoint, files)
            logger.warning("%s Its score says nothing of unseen data.", problem)
            found += files
    return found


def _problem(held: SourceSpec, checkpoint: Location, files: list[str]) -> str:
    return (
        f"validation.dataset {held.name} is not held out: the weights in {checkpoint} have been "
        f"trained on {some_names(files, 1)}."
    )


def _listings(job: JobConfig, with_remote: bool) -> Listings:
    def locations(spec: SourceSpec) -> list[str]:
        if is_remote(spec) and not with_remote:
            return []
        own = definition_of(job.job.task).data_files(job, spec)
        return source_locations(spec, job.training) if own is None else own

    return Listings(locations)


class _Past:
    """What a checkpoint was trained on, by its own run and by those that it branched from."""

    def __init__(self, checkpoint: Location, listings: Listings, with_remote: bool) -> None:
        self._checkpoint, self._listings, self._with_remote = checkpoint, listings, with_remote

    def trained_files(self, held: SourceSpec) -> list[str]:
        """The files of a held-out source that the checkpoint was trained on.

        A source is listed as it is today. Its saved identity tells what has moved or is new.
        """
        (specs, identities), listed = self._sources, set[str]()
        for spec in specs:
            with suppress(FlameError):  # It may be out of this user's reach.
                # The checkpoint may be someone else's, and so may its commands.
                if as_named(spec) == as_named(held) or not runs_commands(spec):
                    listed.update(self._listings.shared(spec, held))
        with closing(Storage(Retrier(0, 0))) as storage:

            def is_trained(at: str) -> bool:
                if not os.path.isfile(at):
                    return at in listed
                if at in listed and any(may_have_had(each, at) for each in identities):
                    return True
                return any(has_sampled(each, storage, at) for each in identities)

            local = () if is_remote(held) else self._listings.files(held).values()
            return sorted(filter(is_trained, {*listed, *local}))

    @cached_property
    def _sources(self) -> tuple[list[SourceSpec], list[Identity]]:
        states = list(self._lineage())
        mixed = [spec for state in states for spec in _mixed_in(state)]
        # A source without a share is in the data position, though it is not read.
        unread = {spec.name for spec in mixed} - {spec.name for spec in mixed if spec.share}
        saved = (each for state in states for each in (state["data"] or {}).get("sources", ()))
        identities = [Identity.from_json(s["identity"]) for s in saved if s["name"] not in unread]
        return _trained(mixed), identities

    def _lineage(self) -> Iterator[State]:
        """The checkpoint's state and its ancestors', as far back as they are still there."""
        state = read_state(self._checkpoint)
        while state and state["step"]:
            yield state
            origin, state = History.of(state).origin, None
            path, first = origin.names.get(INITIAL_PATH), origin.fingerprints.get(INITIAL_PATH)
            if path and first and (self._with_remote or "://" not in path):
                with suppress(FlameError):
                    if fingerprint(INITIAL_PATH, path) == first:
                        state = read_state(locate(path))


def _so_far(plan: RunPlan) -> StageData:
    """Return a resumed run's trained and last held-out sources: none for a new run or branch."""
    if not (plan.start and plan.start.own and plan.done):
        return StageData([], [])
    flat = by_dotted_key(plan.state["config"])
    last = StageData.of(
        DataConfig(**_source_keys(flat, "training")),
        ValidationConfig(**_source_keys(flat, "validation")),
    )
    return StageData(_trained(_mixed_in(plan.state)), last.held_out)


def _mixed_in(state: State) -> list[SourceSpec]:
    settings = [stretch.settings for stretch in History.of(state).stretches if stretch.settings]
    keys = (_source_keys(each, "training") for each in (*settings, by_dotted_key(state["config"])))
    return [spec for each in keys for spec in source_specs(DataConfig(**each))]


def _trained(mixed: list[SourceSpec]) -> list[SourceSpec]:
    # A source whose secret the record lacks cannot be listed.
    return [spec for spec in dict.fromkeys(mixed) if spec.share and "REDACTED" not in repr(spec)]


def _source_keys(settings: Mapping[str, Any], section: str) -> dict[str, Any]:
    return {key: tuple(settings.get(f"{section}.{key}", ())) for key in PER_SOURCE_KEYS}
