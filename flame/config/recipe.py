"""Reading a recipe with those that it extends, and settling which run folder it means.

That is not always its job.dump_folder. A run's job.toml names the folder that it was written in,
which a copy or a move outdates. And a recipe must not train in the folder of one that it extends.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from flame.config.aliases import LENGTH_KEYS
from flame.config.files import read_toml
from flame.config.outputs import CheckpointConfig, leaves_run_folder
from flame.config.settings import Fault, Settings, overlay, pairs_of, read_pairs
from flame.config.stages import STAGES, WrittenStage, read_stages
from flame.errors import UserError
from flame.run_folder import JOB_FILE, METRICS_FILE, SNAPSHOTS

EXTENDS = "job.extends"
MOST_RECIPES = 64
# In a checkout this is a link to configs/, and in a wheel it is a copy.
SHIPPED = Path(__file__).parents[1] / "recipes"
EFFICIENT_RECIPE = SHIPPED / "efficient.toml"
RUN_FOLDER, CHECKPOINT_FOLDER = "job.dump_folder", "checkpoint.folder"


@dataclass(frozen=True)
class Recipe:
    """The settings and stages of a TOML file, merged with those of the files that it extends."""

    settings: Settings
    # None leaves those of the recipes below.
    stages: list[WrittenStage] | None = None
    # The recipes that it extends, and their folders, which it does not inherit.
    parents: list[Path] = field(default_factory=list)
    parents_folders: Settings = field(default_factory=dict)

    def under(self, above: "Recipe") -> "Recipe":
        """This recipe with `above` laid over it."""
        if above.stages is None:
            return Recipe(overlay(self.settings, above.settings), self.stages)
        kept = {n: s for n, s in self.settings.items() if not (above.stages and n in LENGTH_KEYS)}
        return Recipe(overlay(kept, above.settings), above.stages)


def read_recipe(path: Path, faults: list[Fault]) -> Recipe:
    """Read a recipe and all that it extends. What is wrong with its keys goes into `faults`."""
    opened: list[Path] = []
    recipe = _read([path], opened, faults)
    theirs = {
        name: setting
        for name, setting in recipe.settings.items()
        if _names_a_runs_folder(name, setting.value) and setting.source != str(path)
    }
    own = {name: setting for name, setting in recipe.settings.items() if name not in theirs}
    return Recipe(own, recipe.stages, opened[1:], theirs)


def _names_a_runs_folder(name: str, value: str) -> bool:
    return name == RUN_FOLDER or (name == CHECKPOINT_FOLDER and leaves_run_folder(value))


def _read(chain: list[Path], opened: list[Path], faults: list[Fault]) -> Recipe:
    """Read the last recipe of `chain`, in which each extends the next."""
    *children, path = chain
    if os.path.realpath(path) in map(os.path.realpath, children):
        cycle = " extends ".join(map(str, chain))
        raise UserError(f"{children[-1]}: {EXTENDS} makes a cycle: {cycle}. Remove one of them.")
    opened.append(path)
    if len(opened) > MOST_RECIPES:
        raise UserError(f"{chain[0]} extends more than {MOST_RECIPES} recipes, which is the limit.")
    document = read_toml(path, f"{children[-1]}: {EXTENDS}" if children else "job.config_file")
    stages = read_stages(document.pop(STAGES), path, faults) if STAGES in document else None
    settings = read_pairs(pairs_of(document, path, faults), str(path), faults)
    included = settings.pop("job.config_file", None)
    if included and included.value and Path(included.value).name != path.name:
        faults.append(f"{path}: job.config_file cannot include another recipe. Use {EXTENDS}.")
    for each in (settings, *(stage.settings for stage in stages or ())):
        _find_beside(path, each)
    below = Recipe({})
    for parent in settings.pop(EXTENDS).value if EXTENDS in settings else ():
        below = below.under(_read([*chain, find_parent(path, parent)], opened, faults))
    return below.under(Recipe(settings, stages))


def find_parent(recipe: Path, name: str) -> Path:
    """The file that an entry of a recipe's job.extends names. efficient.toml need not be copied."""
    is_shipped = name.removeprefix("configs/") == EFFICIENT_RECIPE.name
    beside = recipe.parent / name
    return EFFICIENT_RECIPE if is_shipped and not os.path.lexists(beside) else beside


def _find_beside(recipe: Path, settings: Settings) -> None:
    """Look beside the recipe for files that it names, so that a copy works from any directory."""
    for name, suffix in {"model.config": ".json", "training.chat_template": ""}.items():
        file = (settings[name].value if name in settings else None) or ""
        is_lost = file and file.endswith(suffix) and not os.path.exists(file)
        if is_lost and os.path.isfile(recipe.parent / file):
            settings[name] = replace(settings[name], value=str(recipe.parent / file))


def leave_parents_folders(path: Path, recipe: Recipe, values: dict[str, Any]) -> list[str]:
    """Keep the recipe at `path` out of the run folders of the recipes that it extends.

    It inherits neither job.dump_folder nor checkpoint.folder, and is refused if it would share
    either. The exception is a run that it has already trained in the inherited folder, which is
    then added to `values`, the job's settings by key. Returns a notice if a folder is dropped.
    """
    theirs = recipe.parents_folders
    if (store := theirs.get(CHECKPOINT_FOLDER)) and CHECKPOINT_FOLDER not in values:
        raise UserError(
            f"{path} extends {store.source}, whose checkpoint.folder is {store.value}. Two runs "
            f"cannot share their checkpoints, so give {path} a checkpoint.folder of its own."
        )
    if RUN_FOLDER in values:
        return []
    checkpoints = values.get(CHECKPOINT_FOLDER, CheckpointConfig.folder)
    inherited, own = theirs.get(RUN_FOLDER), default_run_folder(values)
    # Earlier releases let it inherit the folder, and a run that is under way there stays.
    if inherited and _was_run_by(path, Path(inherited.value), checkpoints):
        values[RUN_FOLDER] = inherited.value
        return []
    for parent in recipe.parents:
        if _was_run_by(parent, Path(own), checkpoints):
            raise UserError(
                f"{path} would train in {own}, which holds the run of {parent}, a recipe in its "
                f"{EXTENDS}. Give it a {RUN_FOLDER} of its own."
            )
    if inherited and inherited.value:
        return [f"{RUN_FOLDER} is not inherited from {inherited.source}: this run's is {own}."]
    return []


def default_run_folder(values: dict[str, Any]) -> str:
    """exp/ plus the name of the recipe or, without one, of the model."""
    path = Path(os.path.abspath(values.get("job.config_file") or values["model.config"] or ""))
    if path.name == "config.json":
        path = path.parent
    # A folder or hub id such as Qwen2.5-0.5B has dots, but no extension.
    return f"exp/{path.stem if path.suffix.lower() in ('.toml', '.json') else path.name}"


def follow_copied_run(recipe: Path, values: dict[str, Any]) -> list[str]:
    """Point job.dump_folder at the run that `recipe` lies in. Returns the notice, if any."""
    home, named = recipe.parent, values["job.dump_folder"]
    is_in_a_run = recipe.name == JOB_FILE and (home / METRICS_FILE).is_file()
    if not is_in_a_run or home.resolve() == Path(named).resolve():
        return []
    checkpoints = home / values.get("checkpoint.folder", CheckpointConfig.folder)
    # Any other folder than the checkpoints' own has been edited in on purpose.
    if checkpoints.resolve().is_relative_to(home.resolve()) and _was_run_in(named, checkpoints):
        values["job.dump_folder"] = str(home)
        return [
            f"{recipe} was written in {named}, so this run has been copied or moved. It goes on in "
            f"{home}. Give --job.dump_folder for another folder."
        ]
    return [
        f"{recipe} lies in a run's folder, but its job.dump_folder is {named}, so the job runs "
        f"there. To run it in {home}, give that as --job.dump_folder."
    ]


def _was_run_in(folder: str, checkpoints: Path) -> bool:
    return any(job["dump_folder"] == folder for job in _saved_jobs(checkpoints))


def _was_run_by(recipe: Path, run: Path, checkpoints: str) -> bool:
    """Whether this recipe trained the run. A submitted job's copy of it is known by its text."""
    named = (job["config_file"] for job in _saved_jobs(run / checkpoints))
    if any(name and os.path.realpath(name) == os.path.realpath(recipe) for name in named):
        return True
    copies = run.glob(f"{SNAPSHOTS}/submit-*/recipe.toml")
    return any(copy.read_bytes() == recipe.read_bytes() for copy in copies)


def _saved_jobs(checkpoints: Path) -> Iterator[dict[str, Any]]:
    """The [job] sections of the latest few checkpoints, of which a run may have thousands."""
    states = sorted(checkpoints.glob("step-*/state.json"), key=lambda path: (len(str(path)), path))
    for state in states[:-4:-1]:
        with contextlib.suppress(OSError, ValueError, KeyError):
            yield json.loads(state.read_bytes())["config"]["job"]
