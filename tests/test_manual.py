"""What the manual tells a reader to type must parse, and where it points must exist."""

import argparse
import importlib
import re
import shlex
from pathlib import Path

import pytest

from flame.__main__ import COMMANDS
from flame.config import loading
from flame.config.consistency import check_consistency
from flame.config.settings import KNOWN_NAMES, KNOWN_SECTIONS
from flame.errors import UserError

ROOT = Path(__file__).parents[1]
SHIPPED = ("configs", "examples", "flame")
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("examples/**/*.md"))
RECIPES = sorted(path for folder in SHIPPED for path in (ROOT / folder).rglob("*.toml"))
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
WITHOUT_JOB_FLAGS = {"export", "import", "report", "generate", "eval", "init", "validate"}
WITHOUT_JOB_FLAGS |= {"status", "upcycle"}
MODULES = {
    "flame.train": "train",
    "flame.utils.convert_dcp_to_hf": "export",
    "flame.utils.convert_hf_to_dcp": "import",
}


def blocks(page, *languages):
    return [text for language, text in FENCE.findall(page.read_text()) if language in languages]


def commands_in(script):
    """Each (flame command, arguments) of a shell script, however it is launched."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line.removeprefix("$ "), posix=True, punctuation_chars="|&;>")
        lexer.whitespace_split = True
        words = []
        for word in [*lexer, ";"]:
            if not word or word.strip("|&;>"):
                words.append(word)
                continue
            yield from _command(words)
            words = []


def _command(words):
    for place, word in enumerate(words):
        rest = words[place + 1 :]
        if word in ("cd", "git", "pip", "shellcheck"):
            return
        if Path(word).name == "train.sh" or word in MODULES:
            yield MODULES.get(word, "train"), rest
            return
        if Path(word).name == "flame" and rest and not rest[0].startswith("--"):
            yield rest[0], rest[1:]
            return


def cases(find):
    return [
        pytest.param(*found, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, found in enumerate(find(page))
    ]


def page_commands(page):
    return [found for script in blocks(page, "bash", "sh") for found in commands_in(script)]


class Parsed(BaseException):
    """Ends a command between reading its flags and acting on them."""


def stop_after(function, check=lambda result: None):
    def stopping(*args, **kwargs):
        check(function(*args, **kwargs))
        raise Parsed

    return stopping


def parse(name, argv, monkeypatch):
    assert name in {*COMMANDS, "import"}
    if "--fit" in argv:
        monkeypatch.setattr("flame.cli.ladder.read_runs", stop_after(lambda path: None))
    elif name in WITHOUT_JOB_FLAGS:
        for method in ("parse_args", "parse_intermixed_args"):
            stopping = stop_after(getattr(argparse.ArgumentParser, method))
            monkeypatch.setattr(argparse.ArgumentParser, method, stopping)
    else:
        monkeypatch.setattr(loading, "_build", stop_after(loading._build, check_consistency))
    for word in argv:
        assert not word.startswith(tuple(f"{s}/" for s in SHIPPED)) or (ROOT / word).exists(), word
    # A reader's own recipe is stood in for, by one that suits LoRA too.
    own = {word for word in argv if word.endswith(".toml") and not (ROOT / word).exists()}
    argv = ["configs/quickstart_moe.toml" if word in own else word for word in argv]
    with pytest.raises((Parsed, SystemExit)) as ending:
        if name == "import":
            importlib.import_module("flame.utils.convert_hf_to_dcp").main(argv)
        importlib.import_module(f"flame.cli.{name}").main(argv)
    assert ending.type is Parsed or (ending.value.code == 0 and "--help" in argv)


@pytest.mark.parametrize(("name", "argv"), cases(page_commands))
def test_a_command_parses(name, argv, monkeypatch):
    parse(name, argv, monkeypatch)


def test_a_wrong_command_would_be_found(monkeypatch):
    script = "A=1 bash train.sh \\\n --training.step 3 # x\nflame report a --out b | cat"
    train, report = commands_in(script)
    assert train == ("train", ["--training.step", "3"])
    with pytest.raises(UserError):
        parse(*train, monkeypatch)
    with pytest.raises(AssertionError):
        parse(*report, monkeypatch)


def test_the_files_that_the_architecture_gives_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page)
    assert len(paths) > 30
    assert [p for p in paths if not any((ROOT / "flame").rglob(p.rstrip("/")))] == []


def test_the_manual_shows_every_command():
    assert {name for page in PAGES for name, _ in page_commands(page)} >= set(COMMANDS)


@pytest.mark.parametrize(("text",), cases(lambda page: [(t,) for t in blocks(page, "toml")]))
def test_a_recipe_in_the_manual_loads(text, tmp_path):
    (tmp_path / "job.toml").write_text(text)
    (tmp_path / "base.toml").touch()  # For a recipe that extends a reader's own.
    check_consistency(loading.load_config(["--job.config_file", str(tmp_path / "job.toml")]))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.name)
def test_a_shipped_recipe_loads(recipe):
    config = loading.load_config(["--job.config_file", str(recipe)])
    check_consistency(config)
    model = config.model.config or ""
    assert not model.endswith(".json") or Path(model).is_file()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = FENCE.sub("", page.read_text())
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
            assert anchor in slugs, f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_keys_in_the_prose_exist(page):
    prose = FENCE.sub("", page.read_text())
    if page.name == "migrating.md":  # Its first columns hold other projects' keys.
        prose = re.sub(r"^\|[^|]*", "", prose, flags=re.MULTILINE).replace("float8.filter_fqns", "")
    named = re.findall(rf"`(?:--)?((?:{'|'.join(KNOWN_SECTIONS)})\.[a-z_0-9]+)[` ]", prose)
    files = (".toml", ".json", ".jsonl", ".safetensors", ".py", ".md", ".sh", ".sbatch")
    modules = {"model.embed_tokens", "model.layers", "model.norm", "model.rotary_emb"}
    assert {key for key in named if not key.endswith(files)} - modules - set(KNOWN_NAMES) == set()
