"""Starting a job's ranks on this node, and starting them again when one dies.

This stands in for torchrun's agent and sets the same variables. The agent imports torch before it
reads an argument, turns every exit status into 1 with a traceback, dies of SIGUSR1, and gives
ranks 30 seconds to save.
"""

import contextlib
import dataclasses
import hashlib
import logging
import os
import shlex
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from flame.config.schema import JobConfig
from flame.config.writing import to_dict
from flame.errors import EXIT_STOPPED, FlameError, UserError
from flame.launch.attempt import TICK_SECONDS, Attempt, Outcome, Requests, catching_signals, lost
from flame.launch.checkouts import ROOT, import_paths, is_installed
from flame.launch.cluster import Cluster, allocator_environment, usable_cores
from flame.launch.debug import patient_timeouts
from flame.launch.lock import lock_run_folder
from flame.launch.nodes import Nodes, meet
from flame.launch.ranks import LocalRanks
from flame.launch.restart import LAUNCH_VARIABLE, RESTART_VARIABLE
from flame.launch.stop import DEADLINE_VARIABLE
from flame.log import Failure, log_to_file, report_failure, setup_logging

TRAINING_MODULE = "flame.train"

logger = logging.getLogger(__name__)


def world_size() -> int:
    return Cluster.from_environment().world_size


def rank_command(module: str, argv: list[str]) -> list[str]:
    # -P: a folder named flame in the working directory must not replace the running code.
    return [sys.executable, "-P", "-m", module, *argv]


def describe_launch(module: str, argv: list[str]) -> str:
    cluster = Cluster.from_environment()
    ranks = f"{cluster.nodes} node(s) x {cluster.ranks_per_node} rank(s)"
    return f"# {ranks}, each running:\n# " + shlex.join(rank_command(module, argv)).replace(
        "\n", "\n# "
    )


def _settings(config: JobConfig, cluster: Cluster) -> dict[str, str]:
    """What all nodes must agree on. Values travel as digests, since they may hold secrets."""
    values: dict[str, object] = {"NNODE": cluster.nodes, "NGPU": cluster.ranks_per_node}
    for section, keys in to_dict(config).items():
        values |= {f"{section}.{key}": value for key, value in keys.items()}
    del values["job.config_file"]
    return {key: hashlib.sha256(ascii(value).encode()).hexdigest() for key, value in values.items()}


@contextlib.contextmanager
def _reserved_port(port: int) -> Iterator[int]:
    """Bind without listening: nothing else is handed the port, yet rank 0 can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            holder.bind(("", port))
        except OSError as error:
            raise UserError(
                f"MASTER_PORT {port} cannot be used: {error.strerror}. "
                "Choose another, or 0 for a free one."
            ) from None
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Elsewhere a second bind would fail.
            holder.close()
        yield port


@dataclass
class _Launch:
    config: JobConfig
    cluster: Cluster
    command: list[str]
    nodes: Nodes
    requests: Requests
    run_folder: Path | None
    deadline: float | None
    lock: int | None = None
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    def environments(self, port: int, restarts: int) -> list[dict[str, str]]:
        local = self.cluster.ranks_per_node
        paths = [*import_paths(), "" if is_installed() else str(ROOT), os.getenv("PYTHONPATH", "")]
        shared = {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // local)),
            "PYTHONUNBUFFERED": "1",
            **allocator_environment(),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "MASTER_ADDR": self.cluster.address,
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(self.cluster.world_size),
            "LOCAL_WORLD_SIZE": str(local),
            "GROUP_RANK": str(self.nodes.rank),
            "GROUP_WORLD_SIZE": str(self.nodes.count),
            LAUNCH_VARIABLE: self.name,
            RESTART_VARIABLE: str(restarts),
        }
        shared.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        if self.deadline is not None:
            shared[DEADLINE_VARIABLE] = str(self.deadline)
        first = self.nodes.rank * local
        return [{**shared, "RANK": str(first + n), "LOCAL_RANK": str(n)} for n in range(local)]

    def prepare(self, held: contextlib.ExitStack) -> None:
        """On node 0: lock the run folder, and tell all nodes the port of the ranks' store."""
        try:
            if self.run_folder is not None and self.lock is None:
                self.lock = held.enter_context(lock_run_folder(self.run_folder))
                self.open_log(self.run_folder)
            # With several nodes, MASTER_PORT is where the launchers meet.
            port = held.enter_context(
                _reserved_port(0 if self.nodes.count > 1 else self.cluster.port)
            )
            self.nodes.send({"port": port, "launch": self.name})
        except FlameError as error:
            self.nodes.send({"refused": asdict(Failure.of(error))})

    def open_log(self, run_folder: Path) -> None:
        colour = not self.config.metrics.disable_color_printing
        try:
            setup_logging(run_folder / "logs" / "launcher.log", colour=colour)
        except OSError as error:
            raise FlameError(f"Cannot write to {run_folder / 'logs'}: {error.strerror}.") from None

    def attempt(self, held: contextlib.ExitStack, restarts: int) -> Outcome:
        if self.nodes.rank == 0:
            self.prepare(held)
        while (start := self.nodes.receive(TICK_SECONDS)) is None:
            if self.requests.interrupts > 1:
                return Outcome(Failure.of(KeyboardInterrupt()))
        if "port" not in start:
            return Outcome(lost(start["lost"]) if "lost" in start else Failure(**start["refused"]))
        self.name = start["launch"]
        environments = self.environments(start["port"], restarts)
        ranks = LocalRanks(self.command, environments, self.config.comm, self.run_folder, self.lock)
        with contextlib.closing(ranks):
            resumable = self.run_folder is not None
            return Attempt(ranks, self.nodes, self.requests, resumable=resumable).watch()

    def explain(self, failure: Failure) -> Failure:
        if self.run_folder is None or failure.kind not in ("killed", "hang", "crash"):
            return failure
        where = f"Each rank's log and stack is in {self.run_folder / 'logs'}"
        if "Timed out waiting" in failure.message:
            where = (
                "It waited for another rank for longer than comm.train_timeout_seconds, or "
                f"comm.init_timeout_seconds before the first step.\n{where}"
            )
        return dataclasses.replace(failure, message=f"{failure.message}\n{where}")

    def run(self, held: contextlib.ExitStack) -> int:
        allowed = self.config.job.max_restarts if self.run_folder else 0
        # Under SLURM all nodes write to one log, where one copy of a message is enough.
        speaks = self.nodes.rank == 0 or "SLURM_STEP_ID" not in os.environ
        restarts = 0
        while (outcome := self.attempt(held, restarts)).failure is not None:
            failure = self.explain(outcome.failure)
            if not outcome.may_restart or restarts == allowed:
                if speaks or failure.kind in ("lost", "interrupt"):
                    report_failure(failure)
                return failure.status
            restarts += 1
            if speaks:
                logger.warning("%s\nRestart %d of %d.", failure.message, restarts, allowed)
        status = EXIT_STOPPED if outcome.stopped_early else 0
        log_to_file(logging.INFO, f"The ranks ended with status {status}.")
        return status


def launch(config: JobConfig, module: str, argv: list[str], *, training: bool = False) -> int:
    """Run `python -m MODULE ARGV` on each rank of this node, and return the job's exit status.

    With `training`, the launch owns the run folder and can be resumed: it takes the lock, keeps
    logs, restarts, and lets the ranks save on a signal.
    """
    limit = config.job.time_limit_seconds()
    deadline = None if limit is None else time.time() + limit
    cluster = Cluster.from_environment()
    config = patient_timeouts(config, cluster.world_size)
    run_folder = Path(config.job.dump_folder) if training else None
    with catching_signals() as requests, contextlib.ExitStack() as held:
        timeout = config.comm.init_timeout_seconds
        nodes = meet(cluster, _settings(config, cluster), timeout, lambda: requests.cancelled)
        held.callback(nodes.close)
        command = rank_command(module, argv)
        return _Launch(config, cluster, command, nodes, requests, run_folder, deadline).run(held)
