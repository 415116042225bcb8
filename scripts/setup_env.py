"""Print the Python that train.sh and test.sh run, after making .venv if that is needed.

    python scripts/setup_env.py [EXTRA...]

It runs before anything is installed, so it needs only the standard library.
"""

import fcntl
import importlib.metadata
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
CONSTRAINTS = ROOT / "constraints.txt"
LOCK = ROOT / ".venv.lock"
# Exists from before an install begins until it has succeeded.
UNFINISHED = ROOT / ".venv.unfinished"
# Small beside torch, and with them every shipped recipe but fla's runs from one command.
LIGHT_EXTRAS = ("s3", "lora", "vision", "video")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def has_dependencies(extras: list[str]) -> bool:
    """Whether this Python meets pyproject.toml. It reads versions and imports none of them."""
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return False
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    optional = project["optional-dependencies"]
    pending = [*project["dependencies"], *(line for extra in extras for line in optional[extra])]
    while pending:
        requirement = Requirement(pending.pop())
        if requirement.marker and not requirement.marker.evaluate():
            continue
        if requirement.name == project["name"]:
            pending += [line for extra in requirement.extras for line in optional[extra]]
            continue
        try:
            version = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            return False
        if not requirement.specifier.contains(version, prereleases=True):
            return False
    return True


def venv_is_ready(extras: list[str]) -> bool:
    if not VENV_PYTHON.exists() or UNFINISHED.exists():
        return False
    meets = subprocess.run([VENV_PYTHON, __file__, "--check", *extras]).returncode == 0
    # Another node may have begun an install in the meantime.
    return meets and not UNFINISHED.exists()


def forget_half_installed_packages() -> None:
    """pip writes INSTALLER after a package's files, yet trusts a package that lacks it."""
    for record in VENV.glob("lib/python*/site-packages/*.dist-info"):
        if not (record / "INSTALLER").exists():
            shutil.rmtree(record)


def install(extras: list[str], lock: int) -> None:
    def run(*command: str | Path) -> None:
        # The child shares the lock, so a pip that outlives us still keeps other nodes out.
        subprocess.run(command, check=True, stdout=sys.stderr, cwd=ROOT, pass_fds=[lock])

    if VENV_PYTHON.is_symlink() and not VENV_PYTHON.exists():
        sys.exit(f"error: the Python that made {VENV} is gone. Delete that folder and run again.")
    say(f"Setting up {VENV}. This takes a few minutes, once.")
    if UNFINISHED.exists():
        forget_half_installed_packages()
    UNFINISHED.touch()
    if not VENV_PYTHON.exists():
        run(sys.executable, "-m", "venv", "--without-pip", VENV)
    if not any(VENV.glob("lib/python*/site-packages/pip-*.dist-info")):
        run(VENV_PYTHON, "-m", "ensurepip", "--default-pip")
    pip = (VENV_PYTHON, "-m", "pip", "install", "--quiet", "--constraint", CONSTRAINTS.name)
    # torch first and by its exact version, so that no other package's range picks the build.
    pins = CONSTRAINTS.read_text(encoding="utf-8").split()
    run(*pip, next(pin for pin in pins if pin.startswith("torch==")))
    run(*pip, "--editable", f".[{','.join([*LIGHT_EXTRAS, *extras])}]")
    UNFINISHED.unlink()


def set_up(extras: list[str]) -> None:
    lock = os.open(LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        say(f"Waiting for another process to set up {VENV}.")
        fcntl.flock(lock, fcntl.LOCK_EX)
    except OSError as error:
        if os.environ.get("NNODE", "1") not in ("", "1"):
            sys.exit(
                f"error: nodes cannot take turns to set up {VENV}: its file system has no locks "
                f"({error.strerror}). Run once on one node first."
            )
    if not venv_is_ready(extras):
        install(extras, lock)


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["--check"]:
        return 0 if has_dependencies(arguments[1:]) else 1
    in_venv = Path(sys.prefix).resolve() == VENV.resolve()
    if has_dependencies(arguments) and not (in_venv and UNFINISHED.exists()):
        print(sys.executable)
        return 0
    try:
        if not venv_is_ready(arguments):
            set_up(arguments)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, OSError) else "see the messages above"
        say(
            f"error: setting up {VENV} failed: {cause}. Run the command again to go on from here, "
            "or activate a Python that has the dependencies in pyproject.toml."
        )
        return 1
    except KeyboardInterrupt:
        say("Interrupted. Run the command again to go on from here.")
        return 1
    print(VENV_PYTHON)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
