"""The rules for resumes that need only the recipe and the checkpoint's state, and no torch."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from flame.checkpoint.folder import SUPERSEDED, own_entries
from flame.checkpoint.history import (
    INITIAL_PATH,
    ORIGIN_KEYS,
    History,
    Origin,
    Settings,
    changed_keys,
    edited_keys,
)
from flame.checkpoint.start import Start, key_for_new_run
from flame.checkpoint.store import locate
from flame.config.schema import JobConfig
from flame.config.skips import Skips
from flame.config.stages import SHARED, has_own_schedule, naming
from flame.config.writing import by_dotted_key, shareable_recipe
from flame.engine.lengths import how_to_redo, saved_stages
from flame.engine.plan import RunPlan, settings_of
from flame.engine.rates import LARGEST_SMOOTH_CHANGE, Rates
from flame.engine.resume.fingerprints import fingerprint
from flame.engine.resume.first_weights import require_same_first_weights
from flame.engine.resume.teacher import require_same_teachers
from flame.errors import UserError


def check_before_launch(plan: RunPlan) -> None:
    """Refuse a recipe that contradicts the run's history: trained steps cannot be edited."""
    start = plan.start
    if start and start.is_resume:
        _require_same_origin(plan, start)
        require_same_teachers(plan)
    if start:
        require_same_first_weights(plan.config, start)
    if start and plan.done:
        _require_same_stages(plan, start)
        _require_same_seed(plan, start)
        _require_untrained_skips(plan, start)
    _require_meant_schedules(plan)


def continued_history(plan: RunPlan) -> History:
    """The history that this start appends to. A first start records where its weights are from."""
    start, past, checkpoint = plan.start, plan.history, plan.config.checkpoint
    asked: Any = {"load_step": checkpoint.load_step, "excluded": checkpoint.exclude_from_loading}
    asked["rollbacks"] = plan.rollbacks
    if start and start.is_resume:
        return replace(past, **asked)
    names = _origin_names(plan.config)
    fingerprints = {key: found for key in names if (found := fingerprint(key, names[key]))}
    origin = Origin(names, fingerprints)
    if start and not start.own:
        parts: Any = {"weights_only": not start.state, "afresh": list(start.excluded)}
        origin = replace(origin, step=plan.done, **parts)
    return History(origin, past.stretches, **asked)


def moved_sources(plan: RunPlan) -> list[JobConfig]:
    """The trained stages whose data has another path now. `before_loading` compares its content."""
    return [job for job in _fixed_stages(plan) if changed_keys(*_then_and_now(plan, job))]


def edit_error(plan: RunPlan, job: JobConfig, changes: list[str]) -> UserError:
    """The refusal of changes to a stage that has been trained, or to a finished run."""
    assert plan.start is not None
    stage, listed = job.stage, "; ".join(changes)
    if not stage.name:
        return UserError(
            f"The run in {job.job.dump_folder} is finished, at step {stage.end}, so this cannot "
            f"take effect: {listed}. For a new run, give another {key_for_new_run(plan.start.path)}"
            ". To train this one further with it, raise training.steps."
        )
    later = next((each.stage.name for each in plan.jobs if each.stage.end > plan.done), "NAME")
    return UserError(
        f"Its steps {stage.start + 1} to {min(stage.end, plan.done)} have been trained with other "
        f"settings: {listed}. Restore them. To change only the steps to come, set the key in a "
        f"stage that has some, as in --stages.{later}.KEY. {how_to_redo(plan.start, stage.start)}"
    )


def _require_same_stages(plan: RunPlan, start: Start) -> None:
    """The stages that have begun keep their names and order, and the fixed ones their settings."""
    begun = [s for s in saved_stages(plan.state).values() if s.name and s.start < plan.done]
    names = [job.stage.name for job in plan.jobs]
    for index, stage in enumerate(begun if start.own else ()):
        if names[index : index + 1] != [stage.name]:
            raise UserError(
                f"The run in {plan.config.job.dump_folder} has trained the stages "
                f"{', '.join(each.name for each in begun)}, up to step {plan.done}. The recipe "
                f"no longer has {stage.name} as stage {index + 1}. Restore it, and add new "
                f"stages after those. {how_to_redo(start, stage.start)}"
            )
    for job in _fixed_stages(plan):
        then, now = _then_and_now(plan, job)
        if edited := edited_keys(then, now):
            changes = [f"{key} was {_spelt(then[key])}, is {_spelt(now[key])}" for key in edited]
            with naming(plan.stage_of(job)):
                raise edit_error(plan, job, changes)


def _fixed_stages(plan: RunPlan) -> Iterator[JobConfig]:
    """The recipe's stages that describe trained steps, and so must keep those steps' settings.

    The stage that is under way is not one: it may change for its steps to come, and the history
    records that. Nor is a branch held to its parent's steps, unless it repeats the stage's name.
    """
    history, saved = plan.history, saved_stages(plan.state)
    for job in (job for job in plan.jobs if job.stage.start < plan.done):
        name, then = job.stage.name, history.at(min(job.stage.end, plan.done))
        is_parents = not (plan.start and plan.start.own) or then.end <= history.origin.step
        if is_parents and not (name and name == then.stage):
            continue
        was_over = name and name in saved and saved[name].end <= plan.done and not is_parents
        if job.stage.end <= plan.done or was_over or then.stage != name:
            yield job


def _then_and_now(plan: RunPlan, job: JobConfig) -> tuple[Settings, Settings]:
    """The settings that trained a stage's latest step, and those that the recipe gives it now."""
    return plan.history.at(min(job.stage.end, plan.done)).settings, settings_of(job)


def _spelt(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."


def _require_meant_schedules(plan: RunPlan) -> None:
    """Refuse a new stage that sets no schedule, where that would stretch an earlier cooldown."""
    saved = saved_stages(plan.state)
    stages, owner = plan.config.stages, plan.jobs[0]
    for stage, job in list(zip(stages, plan.jobs, strict=False))[1:]:
        if has_own_schedule(stage):
            owner = job
            continue
        was = saved.get(stage.name) if plan.done else None
        was_shared = was is not None and was.schedule_start == job.stage.schedule_start
        if stage.changes.get(SHARED) or was_shared or job.stage.start < plan.done:
            continue
        if (owner.stage_index and Rates.of(owner).decays) or _reheats(plan, owner):
            earlier = plan.jobs[job.stage_index - 1].stage.name
            raise UserError(
                f"{stage.place}: it sets no key of [lr_scheduler], so the decay of stage "
                f"{earlier} would be stretched over it, and that stage would no longer end cooled "
                "down. Give it a schedule of its own, such as lr_scheduler.warmup_steps = 100 with "
                f"its optimizer.lr. If one decay over both is meant, set {SHARED} = true in it."
            )


def _reheats(plan: RunPlan, owner: JobConfig) -> bool:
    """Whether a longer schedule would raise a learning rate that has already decayed.

    `owner` is the stage that begins the schedule. One whose decay has just ended counts too.
    """
    if plan.done <= owner.stage.start:
        return False
    then = Rates.recorded_in(plan.history.at(plan.done))
    now = replace(then, end=owner.stage.schedule_end)
    rise = now.at(plan.done + 1) - then.at(min(plan.done + 1, then.end))
    return then.decays and (plan.done == then.end or rise > LARGEST_SMOOTH_CHANGE * then.peak)


def _require_same_seed(plan: RunPlan, start: Start) -> None:
    then, now = plan.history.at(plan.done).settings["training.seed"], plan.config.training.seed
    if then != now and "dataloader" not in start.excluded:
        raise other_seed_error(start, then, now)


def _require_untrained_skips(plan: RunPlan, start: Start) -> None:
    passed = Skips.of(plan.history.skipped)
    for each in Skips.of(plan.config.training.skip_batches).within(0, plan.done).ranges:
        if each not in passed.ranges:
            first = next(n for n in each if not any(n in known for known in passed.ranges))
            step = first - sum(len(known) for known in passed.ranges if known.start < first)
            how = "add --checkpoint.load_step with" if start.own else "branch from"
            raise UserError(
                f"training.skip_batches has batch {first}, which step {step} has trained already. "
                f"To train again without it, {how} a saved step before {step}, or begin a new run. "
                f"To go on from step {plan.done}, skip only batches after "
                f"{passed.batch_of(plan.done)}."
            )


def other_seed_error(start: Start, then: int, now: int) -> UserError:
    """The refusal of a new seed for data that has been read in the order of the old one."""
    return UserError(
        f"training.seed is {now}, but {start.path} has read its data in the order of seed {then}. "
        f"Set it to {then} for the data to go on. Or add --checkpoint.exclude_from_loading "
        "dataloader to start the data again in the new order, which repeats what has been read."
    )


def _origin_names(config: JobConfig) -> dict[str, str]:
    """The recipe's values of the keys that name weights to begin from."""
    given = by_dotted_key(shareable_recipe(config))
    return {key: given[key] for key in ORIGIN_KEYS if given.get(key)}


def _require_same_origin(plan: RunPlan, start: Start) -> None:
    """Refuse a resume whose recipe names other initial weights, since they would be ignored."""
    origin, names = plan.history.origin, _origin_names(plan.config)
    weights_only = plan.config.checkpoint.initial_load_model_weights_only
    for key in ORIGIN_KEYS:
        then, now = origin.names.get(key), names.get(key)
        if not _is_same_weights(start, key, then, now, origin.fingerprints.get(key)):
            began = f"{key} {then}" if then else f"no {key}"
            change = (
                f"it is now {now or 'unset'}" if now != then else "that holds other weights now"
            )
            raise UserError(
                f"{start.path} belongs to a run that began with {began}, and {change}. To go on "
                f"with that run, {'restore' if then and now != then else 'unset'} the key. To "
                f"begin a new run or a branch, give it a {key_for_new_run(start.path)} of its own."
            )
    if INITIAL_PATH in names and weights_only != origin.weights_only:
        raise UserError(
            f"{start.path} belongs to a branch that began with "
            f"checkpoint.initial_load_model_weights_only {json.dumps(origin.weights_only)}. "
            f"Restore that, or begin another branch in another "
            f"{key_for_new_run(start.path)}."
        )


def _is_same_weights(
    start: Start, key: str, then: str | None, now: str | None, first: str | None
) -> bool:
    """Whether a key's value `now` names the weights that its value `then` did, or can be ignored.

    `first` is the fingerprint that those weights had at the run's first start.
    """
    if then is None:
        return now is None
    is_checkpoint = key == INITIAL_PATH
    there = fingerprint(key, then)
    if now is None:  # A base model that is gone is no longer needed. A hub id has no fingerprint.
        is_gone = there != first if first else then.startswith(("/", ".")) and not there
        return is_checkpoint or is_gone
    if now == then:
        # The run's own export may have replaced its base, and a parent may have gone back.
        run = start.path.resolve()
        is_own = isinstance(run, Path) and run.is_relative_to(Path(then).resolve())
        if is_own or not first or there in (None, first):
            return True
        shelved = own_entries(locate(then).parent / SUPERSEDED) if is_checkpoint else []
        return any(fingerprint(key, str(entry.path)) == first for entry in shelved)
    first, found = first or there, fingerprint(key, now)
    if first and found:
        return first == found
    is_moved = (first or found) and PurePosixPath(then).name == PurePosixPath(now).name
    return bool(is_moved and not there) or Path(then).resolve() == Path(now).resolve()
