"""Print the Python that train.sh and test.sh run, after making .venv if that is needed.

    python scripts/setup_env.py [--torch VERSION] [EXTRA...]
    python scripts/setup_env.py --transformers-4

With --torch, it is always an environment of its own, which holds that release of torch. VERSION may
also be oldest or newest. With --transformers-4, it is the one that tests load exports in. This runs
before anything is installed, so it needs only the standard library.
"""

import argparse
import fcntl
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Small beside torch, and with them every shipped recipe but fla's runs from one command.
LIGHT_EXTRAS = ("s3", "lora", "vision", "video")
# The ends of the range that is tested. constraints.txt has the usual release.
TORCH_RELEASES = {"oldest": "2.11.0", "newest": "2.14.1"}
# What serving and conversion tools pin. flame itself does not run on it.
TRANSFORMERS_4 = ("transformers==4.57.6", "peft==0.17.1", "pillow")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def requirements(extras: list[str]) -> list[str]:
    """Those of pyproject.toml, with its own extras spelled out."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    found, pending = list(project["dependencies"]), list(extras)
    while pending:
        for line in project["optional-dependencies"][pending.pop()]:
            if own := re.fullmatch(rf"{project['name']}\[(.*)\]", line):
                pending += own[1].split(",")
            else:
                found.append(line)
    return found


def has_dependencies(extras: list[str]) -> bool:
    """Whether this Python meets pyproject.toml. It reads versions and imports none of them."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return False
    for requirement in map(Requirement, requirements(extras)):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            return False
        if not requirement.specifier.contains(version, prereleases=True):
            return False
    return True


class Venv:
    def __init__(self, torch: str | None, transformers_4: bool = False) -> None:
        self.torch, self.transformers_4 = torch, transformers_4
        suffix = "-transformers-4" if transformers_4 else f"-torch-{torch}" if torch else ""
        self.folder, self.is_main = ROOT / f".venv{suffix}", not suffix
        self.python = self.folder / "bin" / "python"
        self.lock = ROOT / f"{self.folder.name}.lock"
        # Exists from before an install begins until it has succeeded.
        self.unfinished = ROOT / f"{self.folder.name}.unfinished"

    def is_ready(self, extras: list[str]) -> bool:
        if not self.python.exists() or self.unfinished.exists():
            return False
        check = [self.python, __file__, "--check", *extras]
        meets = self.transformers_4 or subprocess.run(check).returncode == 0
        # Another node may have begun an install in the meantime.
        return meets and not self.unfinished.exists()

    def set_up(self, extras: list[str]) -> None:
        lock = os.open(self.lock, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another process to set up {self.folder}.")
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:
            if os.environ.get("NNODE", "1") not in ("", "1"):
                sys.exit(
                    f"error: nodes cannot take turns to set up {self.folder}: its file system has "
                    f"no locks ({error.strerror}). Run once on one node first."
                )
        if not self.is_ready(extras):
            self._install([*LIGHT_EXTRAS, *extras], lock)

    def _install(self, extras: list[str], lock: int) -> None:
        def run(*command: str | Path) -> None:
            # The child shares the lock, so a pip that outlives us still keeps other nodes out.
            subprocess.run(command, check=True, stdout=sys.stderr, cwd=ROOT, pass_fds=[lock])

        if self.python.is_symlink() and not self.python.exists():
            sys.exit(
                f"error: the Python that made {self.folder} is gone. Delete that folder and run "
                "again."
            )
        say(f"Setting up {self.folder}. This takes a few minutes, once.")
        if self.unfinished.exists():
            self._forget_half_installed_packages()
        self.unfinished.touch()
        if not self.python.exists():
            run(sys.executable, "-m", "venv", "--without-pip", self.folder)
        if not any(self.folder.glob("lib/python*/site-packages/pip-*.dist-info")):
            run(self.python, "-m", "ensurepip", "--default-pip")
        pins = (ROOT / "constraints.txt").read_text(encoding="utf-8")
        if self.torch:
            pins = re.sub(r"(?m)^torch==.*", f"torch=={self.torch}", pins)
        if self.transformers_4:
            pins = re.sub(r"(?m)^(?!torch==).*", "", pins)
        (constraints := self.folder / "constraints.txt").write_text(pins, encoding="utf-8")
        pip = (self.python, "-m", "pip", "install", "-q", "-c", constraints.relative_to(ROOT))
        # torch first and by its exact version, so that no other package's range picks the build.
        run(*pip, next(pin for pin in pins.split() if pin.startswith("torch==")))
        # Only .venv gets the flame command, since two builds in one checkout would collide.
        others = TRANSFORMERS_4 if self.transformers_4 else requirements(extras)
        run(*pip, *(["-e", f".[{','.join(extras)}]"] if self.is_main else others))
        self.unfinished.unlink()

    def _forget_half_installed_packages(self) -> None:
        """pip writes INSTALLER after a package's files, yet trusts a package that lacks it."""
        for record in self.folder.glob("lib/python*/site-packages/*.dist-info"):
            if not (record / "INSTALLER").exists():
                shutil.rmtree(record)


def torch_release(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+", release := TORCH_RELEASES.get(text, text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not oldest, newest or such as 2.11.0")
    return release


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--torch", type=torch_release)
    parser.add_argument("--transformers-4", action="store_true")
    parser.add_argument("extras", nargs="*")
    arguments = parser.parse_args()
    extras, venv = arguments.extras, Venv(arguments.torch, arguments.transformers_4)
    if arguments.check:
        return 0 if has_dependencies(extras) else 1
    is_unfinished = Path(sys.prefix).resolve() == venv.folder.resolve() and venv.unfinished.exists()
    if venv.is_main and has_dependencies(extras) and not is_unfinished:
        print(sys.executable)
        return 0
    try:
        if not venv.is_ready(extras):
            venv.set_up(extras)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else "see the messages above"
        other = ", or activate a Python that has the dependencies" if venv.is_main else ""
        say(
            f"error: setting up {venv.folder} failed: {cause}. Run the command again to go on from "
            f"here{other}."
        )
        return 1
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to go on from here.")
        return 1
    print(venv.python)
    return 0


if __name__ == "__main__":
    sys.exit(main())
