"""The sections that say where and for how long a job runs."""

from dataclasses import dataclass
from typing import Literal

from flame.config.option import option


@dataclass(frozen=True, kw_only=True)
class JobSection:
    config_file: str | None = option(None, "The TOML recipe. Flags beat it.")
    dump_folder: str = option(
        "", "The run folder. Unset: exp/ plus the recipe's or model config's name."
    )
    description: str = option("", "A note for the log.")
    print_args: bool = option(False, "Print the merged config at start-up.")
    task: Literal["causal_lm", "vision_language", "flow_matching"] = option(
        "causal_lm", "What is trained."
    )
    dry_run: bool = option(False, "Print the config and the launch command or script, then stop.")
    time_limit: str | None = option(None, "Seconds or HH:MM:SS; save and stop before it runs out.")
    max_restarts: int = option(0, "How often to start again after a rank dies.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class CommConfig:
    init_timeout_seconds: int = option(
        300, "How long a collective may take until the first step is done.", at_least=1
    )
    train_timeout_seconds: int = option(100, "How long a collective may take later.", at_least=1)
    trace_buf_size: int = option(
        20000, "Collectives kept by the flight recorder. 0 turns it off.", at_least=0
    )
    host_timeout_seconds: int = option(
        3600, "How long ranks wait for one that is reading data or saving.", at_least=1
    )


@dataclass(frozen=True, kw_only=True)
class SlurmConfig:
    nodes: int = option(1, "Nodes to ask for.", at_least=1)
