"""`flame init`: copy a shipped recipe with the files that it names, or the examples."""

import argparse
import shlex
import shutil
from pathlib import Path

import tomli

from flame.config.files import local_path
from flame.config.loading import QUICKSTART_RECIPE
from flame.config.recipe import EFFICIENT_RECIPE, SHIPPED, find_parent
from flame.errors import FlameError, UserError, nearest
from flame.files import is_same_file
from flame.launch.checkouts import PACKAGE
from flame.tools.tables import table_lines

# In a checkout this is a link to examples/, and in a wheel it is a copy.
EXAMPLES = PACKAGE / "examples"
EXAMPLES_SUMMARY = "A model, optimizer, data source and task of your own, and a Kubernetes job"
LION_FLAGS = "--optimizer.name Lion --optimizer.lr 3e-4"


def recipes() -> dict[str, Path]:
    """The shipped recipes' files, by name."""
    paths = [QUICKSTART_RECIPE, PACKAGE / "models" / "fla.toml", *sorted(SHIPPED.glob("*.toml"))]
    return {path.stem: path for path in paths}


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="flame init", description="Copy a recipe and its model config, or the examples."
    )
    parser.add_argument(
        "recipe", nargs="?", metavar="RECIPE", help="or examples; default: list them"
    )
    parser.add_argument(
        "folder", nargs="?", type=local_path, default=Path(), metavar="DIR", help="default: here"
    )
    arguments, shipped = parser.parse_args(argv), recipes()
    if arguments.recipe is None:
        rows = [(name, _summary(path)) for name, path in shipped.items()]
        lines = table_lines([*rows, (EXAMPLES.name, EXAMPLES_SUMMARY)])
        print("What flame init can copy:", *lines, sep="\n  ")
        print(f"Copy one with: flame init {QUICKSTART_RECIPE.stem}")
        return 0
    name = Path(arguments.recipe).name.removesuffix(".toml")
    if name == EXAMPLES.name:
        folder, files = arguments.folder / name, sorted(filter(Path.is_file, EXAMPLES.iterdir()))
        _copy({folder / file.name: file for file in files})
        print(f"Wrote {', '.join(file.name for file in files)} to {folder}.")
        plugin = shlex.quote(str(folder / "lion.py"))
        print(f"Try one with: flame train --job.plugins {plugin} {LION_FLAGS}")
        return 0
    if name not in shipped:
        raise UserError(
            f"There is no recipe {name}. Did you mean {nearest(name, [*shipped, EXAMPLES.name])}? "
            "`flame init` lists them."
        )
    recipe = arguments.folder / shipped[name].name
    copies = {recipe: shipped[name]}
    sections = tomli.loads(shipped[name].read_text("utf-8"))
    if parent := sections.get("job", {}).get("extends"):
        copies[arguments.folder / parent] = find_parent(shipped[name], parent)
    if (model := sections.get("model", {}).get("config", "")).startswith("configs/"):
        copies[arguments.folder / model] = SHIPPED / Path(model).name
    _copy(copies)
    print(f"Wrote {' and '.join(map(str, copies))}.")
    if shipped[name] == EFFICIENT_RECIPE:
        print(f'In a recipe beside it, write under [job]: extends = "{recipe.name}"')
    else:
        print(f"Train with: flame train --job.config_file {shlex.quote(str(recipe))}")
    return 0


def _summary(recipe: Path) -> str:
    """The first sentence of a recipe's opening comment."""
    opening = recipe.read_text("utf-8").partition("\n\n")[0]
    return " ".join(opening.replace("#", "").split()).partition(". ")[0].removesuffix(".")


def _copy(copies: dict[Path, Path]) -> None:
    """Copy each source to its target, or nothing at all if that would replace another file."""
    for target, source in copies.items():
        if target.exists() and not is_same_file(target, source):
            raise UserError(f"{target} exists already. Name another folder.")
    try:
        for target, source in copies.items():
            if not target.exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)
    except OSError as error:
        raise FlameError(f"Cannot write {error.filename}: {error.strerror}.") from None
