"""A recipe's `[[stages]]`: reading and checking them, and the settings that hold in each."""

import re
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flame.config.aliases import LENGTH_KEYS, RIVALS
from flame.config.data import PER_SOURCE_KEYS
from flame.config.distill import TEACHER
from flame.config.keys import KEYS, SECTIONS, SPECIAL_TOKENS
from flame.config.schema import JobConfig, Stage
from flame.config.settings import Fault, Settings, merge_tables, overlay, pairs_of, read_pairs
from flame.errors import FlameError, UserError

STAGES = "stages"
MOST_STAGES = 256
SHARED, OPTIONS = "lr_scheduler.shared", "optimizer.options"
# The keys that turn a section on, each with the outcome and the cure if it is forgotten.
SWITCHES = {
    "lora.rank": "all the weights would be trained. Set lora.rank, or 0 for no adapters.",
    TEACHER: 'nothing would be distilled. Set that, or "" for no teacher.',
    "mtp.layers": "there would be no extra layers. Set that, or 0 for none.",
}
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
# What a resumed run cannot change, or the launcher has acted on.
_FIXED = re.compile(
    r"(job|slurm|comm|lora|scaling|init|experimental)\..*|optimizer\.name|mtp\.layers"
    r"|model\.(?!overrides|attention|converters|special_tokens).*"
    r"|checkpoint\.(?!interval|keep_).*"
    r"|training\.(seed|data_order|transforms|stop_at_step|skip_batches|max_rollbacks)"
)
_CHANGEABLE_MODEL_FIELDS = re.compile("rope|rotary|position|window|seq_len|drop")
# A later stage's own schedule takes only its shape from the one before.
_NEW_SCHEDULE = {
    "lr_scheduler.warmup_steps": 0,
    "lr_scheduler.warmup_fraction": None,
    "lr_scheduler.decay_ratio": None,
    "lr_scheduler.decay_steps": None,
}


@dataclass(frozen=True)
class WrittenStage:
    """A stage as it was read, with the spelling and source of each setting for messages."""

    name: str
    place: str
    settings: Settings


def read_stages(tables: Any, path: Path, faults: list[Fault]) -> list[WrittenStage]:
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UserError(f"{path}: begin each stage with [[stages]], in double brackets.")
    if len(tables) > MOST_STAGES:
        raise UserError(f"{path} has {len(tables)} stages, and the limit is {MOST_STAGES}.")
    stages: list[WrittenStage] = []
    for number, table in enumerate(tables, 1):
        name = table.pop("name", None)
        is_taken = any(stage.name == name for stage in stages)
        if is_taken or not isinstance(name, str) or not _NAME.fullmatch(name):
            raise UserError(
                f"{path}, stage {number}: it needs a name of its own, of letters, digits, - and _."
            )
        place = f"{path}, stage {number} ({name})"
        lengths = [(key, table.pop(key)) for key in list(table) if _full(key) != key]
        pairs = [*((_full(key), value) for key, value in lengths), *pairs_of(table, place, faults)]
        stages.append(WrittenStage(name, place, read_pairs(pairs, place, faults)))
    return stages


def with_flags(
    stages: list[WrittenStage], pairs: list[tuple[str, Any]], source: str, faults: list[Fault]
) -> list[WrittenStage]:
    """The stages with flags laid over them. `pairs` are named stages.NAME.KEY."""
    by_name = {stage.name: stage for stage in stages}
    for spelling, value in pairs:
        name, _, key = spelling.removeprefix(f"{STAGES}.").partition(".")
        if name not in by_name or not key:
            faults.append(
                f"{source}: {spelling} must be {STAGES}.NAME.KEY, and the recipe's stages are: "
                f"{', '.join(by_name) or 'none'}."
            )
            continue
        given = read_pairs([(_full(key), value)], source, faults)
        by_name[name] = replace(by_name[name], settings=overlay(by_name[name].settings, given))
    return list(by_name.values())


def _full(key: str) -> str:
    return f"training.{key}" if f"training.{key}" in LENGTH_KEYS else key


def check_stage(stage: WrittenStage, faults: list[Fault]) -> None:
    """Add a fault if the stage has no length, or sets what cannot change during a run."""
    if all(stage.settings[key].value is None for key in LENGTH_KEYS if key in stage.settings):
        faults.append(f"{stage.place}: give its length as steps, tokens, epochs or flops.")
    fixed = [setting.spelling for name, setting in stage.settings.items() if _FIXED.fullmatch(name)]
    if overrides := stage.settings.get("model.overrides"):
        fields = _fixed_model_fields(overrides.value)
        fixed += [f"model.overrides.{field}" for field in fields]
    faults += [
        f"{stage.place}: {key} cannot change during a run. Set it outside the stages."
        for key in fixed
    ]


def _fixed_model_fields(fields: dict[str, Any]) -> Iterator[str]:
    for name, value in fields.items():
        if not _CHANGEABLE_MODEL_FIELDS.search(name):
            inner = _fixed_model_fields(value) if isinstance(value, dict) else None
            yield from [name] if inner is None else (f"{name}.{field}" for field in inner)


def keys_reset_by(names: Container[str]) -> list[str]:
    """Return the keys that setting `names` resets: a new dataset resets its split, for example."""
    sections = [section for section in ("training", "validation") if f"{section}.dataset" in names]
    keys = [f"{section}.{key}" for section in sections for key in PER_SOURCE_KEYS]
    amounts = ["validation.steps", "validation.tokens"]  # Either replaces the other.
    return keys + amounts * any(name in names for name in amounts)


def has_own_schedule(stage: Stage) -> bool:
    """Whether the stage begins a new learning rate schedule."""
    return any(name.startswith("lr_scheduler.") and name != SHARED for name in stage.changes)


def joined(earlier: Iterable[str] | None, later: Iterable[str] | None) -> tuple[str, ...]:
    """Two values of model.special_tokens as one. A token keeps its id, so none is ever dropped."""
    return tuple(dict.fromkeys([*(earlier or ()), *(later or ())]))


def stage_configs(config: JobConfig) -> list[JobConfig]:
    """A whole job config for each stage. A stage's change holds until a later one changes it."""
    configs, current = [], replace(config, stages=())
    for stage in config.stages:
        reset = [*LENGTH_KEYS, SHARED, *keys_reset_by(stage.changes)]
        values = {name: KEYS[name].default for name in reset}
        values |= (_NEW_SCHEDULE if has_own_schedule(stage) else {}) | stage.changes
        values[SPECIAL_TOKENS] = joined(current.model.special_tokens, values.get(SPECIAL_TOKENS))
        with naming(stage):
            for name, value in values.items():
                key = KEYS[name]
                value = merge_tables(key.value_in(current), value) if key.is_table else value
                section: Any = current.section(SECTIONS[key.section])
                current = current.with_section(replace(section, **{key.field: value}))
        configs.append(current)
    return configs or [config]


@contextmanager
def naming(stage: Stage | None) -> Iterator[None]:
    """Put the stage's place in the recipe before the message of any error in the block."""
    try:
        yield
    except FlameError as error:
        if stage is None:
            raise
        raise type(error)(f"{stage.place}: {error}") from error


DECAY_TYPE = "lr_scheduler.decay_type"
DECAY_LENGTHS = ("lr_scheduler.decay_steps", "lr_scheduler.decay_ratio")


def judge_flags(
    given: Settings, first: Settings, stages: list[WrittenStage], faults: list[Fault]
) -> list[str]:
    """Add a fault for each flag in `given` that the first stage overrides.

    Returns notices of the flags that a later stage overrides. `first` are the settings of the first
    stage, with all that is outside the stages.
    """
    notices, holding = [], []
    for name, flag in given.items():
        if name not in KEYS or flag.value is None or name == SPECIAL_TOKENS:
            continue
        found = first[name].value if name in first else None
        is_table = KEYS[name].is_table
        if found == (merge_tables(found or {}, flag.value) if is_table else flag.value):
            holding += [] if is_table else [name]
        else:
            faults.append(
                f"{flag.source}: {flag.spelling} would hold in no stage, since the first stage's "
                f"own settings replace it. Give it as --stages.{stages[0].name}.{name}."
            )
    for stage in stages[1:]:
        rivals = (name for names in RIVALS if stage.settings.keys() & names for name in names)
        ended = {*stage.settings, *rivals, *keys_reset_by(stage.settings)}
        if beaten := [name for name in holding if name in ended]:
            holding = [name for name in holding if name not in beaten]
            notices.append(
                f"From stage {stage.name} on, its own {', '.join(beaten)} holds, and not the "
                f"flag's. To change that, give --stages.{stage.name}.{beaten[0]}."
            )
    return notices


def idle_keys(settings: Settings, stages: list[WrittenStage], given: Settings) -> list[str]:
    """Return a fault for each key that another setting cancels, as lora.alpha without a rank."""
    faults: list[str] = []
    layers = [settings, *(stage.settings for stage in stages)]
    for switch, outcome in SWITCHES.items():
        if not any(switch in each for each in layers):
            faults += [
                f"{setting.source}: {name} is set, but without {switch} {outcome}"
                for each in layers
                for name, setting in each.items()
                if name in KEYS and KEYS[name].section == KEYS[switch].section
                if setting.value is not None
            ][:1]
    if SHARED in settings and settings[SHARED].value:
        faults.append(f"{settings[SHARED].source}: {SHARED} belongs in a stage after the first.")
    # An optimizer's function judges its options, and is called only when its stage begins.
    first = settings[OPTIONS].value if OPTIONS in settings else {}
    faults += [
        f"{stage.place}: {OPTIONS}.{name} first appears here, too late to be checked. Give it a "
        "value outside the stages too."
        for stage in stages[1:]
        for name in (stage.settings[OPTIONS].value if OPTIONS in stage.settings else ())
        if name not in first
    ]

    # The decay's length counts as asked for where it is given on top of the constant shape.
    shape, recipe = settings.get(DECAY_TYPE), given.get("job.config_file")
    on_top = {name: given[name] for name in DECAY_LENGTHS if name in given}
    if shape and recipe and shape.source != str(Path(recipe.value)):
        on_top |= {n: s for n, s in settings.items() if s.source == str(Path(recipe.value))}
    for own in ({} if DECAY_TYPE in given else on_top, *(stage.settings for stage in stages[1:])):
        shape = own.get(DECAY_TYPE, shape)
        asked = [own[name] for name in DECAY_LENGTHS if name in own and own[name].value]
        if asked and shape and shape.value == "constant" and DECAY_TYPE not in own:
            faults.append(
                f"{asked[0].source}: {asked[0].spelling} asks for a decay, but {DECAY_TYPE} is "
                f"constant (from {shape.source}). Set that to linear, sqrt or cosine."
            )
        others = [name for name in own if name.startswith("lr_scheduler.") and name != SHARED]
        if SHARED in own and own[SHARED].value and others:
            faults.append(
                f"{own[SHARED].source}: {SHARED} goes on in the schedule of the stage before, and "
                f"{others[0]} begins a new one. Keep one of them."
            )
    return faults
