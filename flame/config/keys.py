"""Every key of the schema by its dotted name, and which of the keys apply to a task."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, get_origin, get_type_hints

from flame.config.option import Rules
from flame.config.scaling import RoleSettings
from flame.config.schema import CORE_SECTIONS, JobConfig
from flame.config.task_schema import schema_of, schemas
from flame.errors import UserError
from flame.plugins import TASKS

CHAT_TEMPLATE = "training.chat_template"
# The value of it that selects the built-in template.
CHATML = "chatml"
SPECIAL_TOKENS = "model.special_tokens"


@dataclass(frozen=True)
class Key:
    """One config key, such as training.steps, with its type, default and rules."""

    section: str
    field: str
    annotation: Any
    default: Any
    rules: Rules

    @property
    def name(self) -> str:
        return f"{self.section}.{self.field}"

    @property
    def is_list(self) -> bool:
        return get_origin(self.annotation) is tuple

    @property
    def is_table(self) -> bool:
        return get_origin(self.annotation) is dict

    def value_in(self, config: JobConfig) -> Any:
        return getattr(config.section(SECTIONS[self.section]), self.field)

    def is_changed_in(self, config: JobConfig) -> bool:
        return self.value_in(config) != self.default


def _keys_of(section: str, section_type: type) -> list[Key]:
    annotations = get_type_hints(section_type)
    return [
        Key(
            section,
            field.name,
            annotations[field.name],
            field.default if field.default_factory is MISSING else field.default_factory(),
            field.metadata["rules"],
        )
        for field in fields(section_type)
    ]


# The task that each of the other sections belongs to.
TASK_OF_SECTION = {each.section[0]: name for name, each in schemas().items() if each.section}
SECTIONS = CORE_SECTIONS | dict(each.section for each in schemas().values() if each.section)
KEYS: dict[str, Key] = {
    key.name: key for name, kind in SECTIONS.items() for key in _keys_of(name, kind)
}


# The sections whose keys only tune one feature, and that feature.
_FEATURE_SECTIONS = {
    "float8": "float8",
    "lora": "lora",
    "moe": "experts",
    "distill": "language_model",
    "mtp": "multi_token",
    "scaling": "roles",
    "init": "roles",
}


def keys_of_task(task: str) -> list[str]:
    """The names of the keys that can take effect under this job.task."""
    hidden = sections_of_other_tasks(task)
    lacking = _keys_without_feature(task) if task in TASKS.names() else []
    return [key.name for key in KEYS.values() if key.section not in hidden and key not in lacking]


def _keys_without_feature(task: str) -> list[Key]:
    usable = (None, "any", *schema_of(task).features)
    return [key for key in KEYS.values() if key.rules.needs not in usable]


def _changed_without_feature(config: JobConfig) -> list[Key]:
    return [key for key in _keys_without_feature(config.job.task) if key.is_changed_in(config)]


def role_settings(config: JobConfig) -> RoleSettings:
    keys = (key for key in KEYS.values() if key.rules.needs == "roles")
    names = tuple(key.name for key in keys if key.is_changed_in(config))
    return RoleSettings(config.scaling, config.init, names)


def refuse_keys_of_other_tasks(config: JobConfig) -> None:
    """Refuse keys that are set, but need a feature that the job's task lacks."""
    task, name = schema_of(config.job.task), config.job.task
    reasons = {str(feature): reason for feature, reason in task.reasons.items()}
    if faults := [
        f"job.task {name} cannot use {key.name}: "
        f"{reasons.get(str(key.rules.needs), 'it has no such feature')}. Unset it."
        for key in _changed_without_feature(config)
        if key.rules.needs not in task.unused
    ]:
        raise UserError("\n".join(faults))


def unused_key_notices(config: JobConfig) -> list[str]:
    """A notice of the keys that are set, but that the job's task has no use for."""
    names = [key.name for key in _changed_without_feature(config)]
    return [f"No effect under job.task {config.job.task}: {', '.join(names)}."] if names else []


def sections_of_other_tasks(task: str) -> set[str]:
    """The sections that this task has no use for, which --help and a dry run leave out."""
    others = {section for section, owner in TASK_OF_SECTION.items() if owner != task}
    if task not in TASKS.names():
        return others
    features = schema_of(task).features
    return others | {name for name, needed in _FEATURE_SECTIONS.items() if needed not in features}
