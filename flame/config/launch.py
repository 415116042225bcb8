"""The sections that say where and for how long a job runs: `[job]`, `[comm]` and `[slurm]`."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from flame.config.option import option
from flame.errors import UserError
from flame.redaction import HIDDEN

_SECONDS = re.compile(r"\d+(\.\d*)?([eE]\+?\d)?")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]?\d):([0-5]?\d)")
_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_GPUS = re.compile(r"(?:[\w.+-]+:)?([0-9]{1,9})")


def _seconds(days: str | None, hours: str | None, minutes: str | None, seconds: str | None) -> int:
    parts = {86400: days, 3600: hours, 60: minutes, 1: seconds}
    return sum(unit * int(count or 0) for unit, count in parts.items())


def _is_web_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        has_host = bool((parts.hostname or "").encode("idna")) and parts.port != 0
    except ValueError:
        return False
    is_plain = text.isascii() and text.isprintable() and not re.search(r"""[ "'<>\\]""", text)
    return parts.scheme in ("http", "https") and has_host and is_plain


@dataclass(frozen=True, kw_only=True)
class JobSection:
    config_file: str | None = option(
        None, "The TOML recipe. Flags override it.", local_path="input"
    )
    extends: tuple[str, ...] = option(
        (),
        "Recipes that this one builds on, relative to it. Later ones override earlier ones.",
        local_path="input",
    )
    dump_folder: str = option(
        "",
        "The run's output folder. Unset: exp/ plus the recipe's or model config's name.",
        local_path="output",
    )
    description: str = option("", "A note for the log.")
    print_args: bool = option(False, "Print the merged config at start-up.")
    task: str = option(
        "causal_lm", "What to train: causal_lm, another built-in task, or one from job.plugins."
    )
    plugins: tuple[str, ...] = option(
        (),
        "Python files or modules with your own tasks, optimizers or data sources.",
        local_path="input",
    )
    dry_run: bool = option(
        False, "Check and print the config and the launch command, without training."
    )
    time_limit: str | None = option(
        None, "Save and stop within this wall-clock time: seconds or HH:MM:SS."
    )
    max_restarts: int = option(
        0, "How many times to restart from the last checkpoint after a crash.", at_least=0
    )
    notify_url: str | None = option(
        None, "A webhook, such as Slack's or Discord's, that is told of each event. A secret."
    )
    forecast: dict[str, Any] = option(
        {},
        "The loss that flame ladder foresees for this recipe, for the run's report to show.",
        needs="language_model",
    )
    debug_rank: int | None = option(
        None, "A rank that waits for a debugger (debugpy) to attach.", at_least=0
    )
    debug_port: int = option(5678, "The debugger's port, on localhost.", at_least=1, at_most=65535)

    def __post_init__(self) -> None:
        self.time_limit_seconds()
        # A run's own job.toml has only the mark of the secret.
        if self.notify_url not in (None, HIDDEN) and not _is_web_url(str(self.notify_url)):
            raise UserError(
                "job.notify_url is not a URL. Give the whole of the webhook's, from https:// or "
                "http:// on, with no spaces or quotes in it."
            )

    def time_limit_seconds(self) -> float | None:
        if self.time_limit is None:
            return None
        text = self.time_limit.strip()
        seconds = 0.0
        if clock := _CLOCK.fullmatch(text):
            seconds = _seconds(*clock.groups())
        elif _SECONDS.fullmatch(text):
            seconds = float(text)
        if seconds <= 0:
            raise UserError(
                f"job.time_limit is {text!r}. Give seconds above 0, such as 3600, or HH:MM:SS."
            )
        return seconds


@dataclass(frozen=True, kw_only=True)
class CommConfig:
    init_timeout_seconds: int = option(
        300, "Timeout of collectives, until the first step is done.", at_least=1
    )
    train_timeout_seconds: int = option(
        100, "Timeout of collectives, after the first step.", at_least=1
    )
    trace_buf_size: int = option(
        20000, "Collectives kept by the flight recorder. 0 turns it off.", at_least=0
    )
    host_timeout_seconds: int = option(
        3600,
        "Timeout for data, and for a silent rank during start-up, a save or the export.",
        at_least=1,
    )


@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    nodes: int = option(1, "Nodes to ask for.", at_least=1)
    gpus_per_node: Any = option(0, "GPUs on each node: 8, or h100:8. 0: run NGPU ranks on the CPU.")
    gpu_memory_gib: float = option(
        80.0, "Warn if the job is estimated to need more memory than this on a GPU.", above=0
    )
    cpus_per_node: int | None = option(
        None, "CPUs on each node. Unset: 4 for each GPU, or 1 for each CPU rank.", at_least=1
    )
    partition: str | None = option(None, "The partition.")
    account: str | None = option(None, "The account to charge.")
    time: str | None = option(
        None, "The time limit of each allocation: minutes, HH:MM:SS or D-HH:MM:SS."
    )
    signal_seconds: int | None = option(
        None,
        "Save and stop this long before the time limit. Unset: 300, at most a quarter of it.",
        at_least=1,
        at_most=65535,
    )
    requeue: bool = option(True, "Requeue the job after each early stop, until the run is done.")
    max_requeues: int = option(
        5, "How many times to requeue after a lost node or an outage.", at_least=0
    )
    setup: tuple[str, ...] = option(
        (), "Shell lines to run first, such as module load cuda.", split_at_commas=False
    )
    extra: tuple[str, ...] = option(
        (), "More sbatch directives, such as --qos=high.", split_at_commas=False
    )

    def __post_init__(self) -> None:
        self.time_seconds()
        self.gpus()

    def gpus(self) -> int:
        """The number of GPUs in `gpus_per_node`, which may also name their type."""
        if not (match := _GPUS.fullmatch(str(self.gpus_per_node))):
            raise UserError(
                f"slurm.gpus_per_node is {self.gpus_per_node!r}. Give a count such as 8, or a type "
                "and a count such as h100:8."
            )
        return int(match[1])

    def time_seconds(self) -> int | None:
        """An allocation's length, or None for the partition's default or for no limit."""
        if self.time is None:
            return None
        text = self.time.strip()
        if text.upper() in ("INFINITE", "UNLIMITED"):
            return None
        match = _SLURM_TIME.fullmatch(text)
        if match is None:
            raise UserError(f"slurm.time is {text!r}. Give minutes, HH:MM:SS or D-HH:MM:SS.")
        days, first, second, third = match.groups()
        if days is None and third is None:
            return _seconds(None, None, first, second) or None
        return _seconds(days, first, second, third) or None
