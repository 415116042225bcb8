"""The rule for distill.teacher: a stage that has begun keeps its teacher."""

from pathlib import Path

from flame.checkpoint.history import History, Stretch
from flame.config.distill import TEACHER
from flame.config.schema import JobConfig
from flame.config.stages import naming
from flame.engine.plan import RunPlan
from flame.engine.resume.fingerprints import teacher_fingerprint
from flame.errors import UserError
from flame.run_folder import CONFIG


def require_same_teachers(plan: RunPlan) -> None:
    """Refuse a stage that has begun with one teacher, or with none, and now has another.

    A teacher may move, and once its stages are over it may be gone. One from the hub is known
    only when it has been downloaded, by `checked_teacher`.
    """
    history = plan.history
    for job in (job for job in plan.jobs if job.stage.start < plan.done):
        then = history.at(min(job.stage.end, plan.done))
        was, now = then.settings.get(TEACHER), job.distill.teacher
        is_over = job.stage.end <= plan.done
        if then.end <= history.origin.step or (was == now and (is_over or not now)):
            continue
        if was and now and Path(now, CONFIG).is_file():
            is_same = teacher_fingerprint(now) == then.teacher
        else:
            is_same = bool(was and now) and not is_over
        if not is_same:
            with naming(plan.stage_of(job)):
                raise _other_teacher_error(then, now)


def checked_teacher(job: JobConfig, history: History) -> str:
    """The fingerprint of a stage's teacher, which has been loaded. Empty if it has none.

    It must be that of the run's last step, unless a new stage gives another name.
    """
    name = job.distill.teacher
    found = teacher_fingerprint(name) if name else ""
    if name and history.step > history.origin.step:
        last = history.stretches[-1]
        is_meant = job.stage.start >= last.end and last.settings.get(TEACHER) != name
        if found != last.teacher and not is_meant:
            raise _other_teacher_error(last, name)
    return found


def _other_teacher_error(then: Stretch, now: str | None) -> UserError:
    was = then.settings.get(TEACHER)
    change = "that holds another model now" if was == now else f"it is now {now or 'unset'}"
    return UserError(
        f"Steps {then.start + 1} to {then.end} were trained with "
        f"{f'{TEACHER} {was}' if was else f'no {TEACHER}'}, and {change}. Restore that; the same "
        "model in another folder will do. To change the teacher for the steps to come, name it in "
        "a new stage, or in a branch with a job.dump_folder of its own."
    )
