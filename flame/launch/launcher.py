"""The launcher: it starts a job's ranks on this node, restarts them, and returns one exit status.

Each node runs one launcher. With several nodes they first meet (`nodes.py`). Each attempt then
starts the rank processes (`processes.py`) and watches them until all have ended (`attempt.py`).

torch's elastic agent is not used: it kills a node's ranks as soon as one exits with any status but
0, and judges a failure by its own node alone. On one node the launcher never imports torch.
"""

import contextlib
import dataclasses
import hashlib
import logging
import os
import shlex
import sys
import time
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flame.config.flags import without_flag
from flame.config.schema import JobConfig
from flame.config.writing import by_dotted_key, to_dict
from flame.engine.process import allow_many_open_files
from flame.errors import EXIT_STOPPED, FlameError, Unreachable
from flame.launch.attempt import (
    TICK_SECONDS,
    Attempt,
    Nodes,
    Outcome,
    Requests,
    catching_signals,
    lost,
)
from flame.launch.checkouts import ROOT, import_paths, is_installed
from flame.launch.cluster import Cluster, allocator_environment, unused_nodes_warning, usable_cores
from flame.launch.heartbeat import reporting
from flame.launch.lock import LAUNCH_VARIABLE, lock_run_folder
from flame.launch.ports import reserved_port
from flame.launch.processes import LocalRanks
from flame.launch.rank import patient_timeouts
from flame.launch.warm import WarmProcess
from flame.launch.watchdog import DEADLINE_VARIABLE, TRACE_SIZE_VARIABLE
from flame.log import (
    SHOWN_VARIABLE,
    Failure,
    announce_start,
    log_to_file,
    report_failure,
    setup_logging,
)
from flame.metrics.events import record_failure, recording_events

TRAINING_MODULE = "flame.train"
RESTART_VARIABLE = "FLAME_RESTART_COUNT"
# A file that the launcher makes after a failure that a later start, on other nodes, may not meet.
RETRY_FILE_VARIABLE = "FLAME_RETRY_FILE"
# Tells torch that rank 0 need not open the ranks' store.
_HOSTED_STORE_VARIABLE = "TORCHELASTIC_USE_AGENT_STORE"

logger = logging.getLogger(__name__)


def world_size() -> int:
    """The number of ranks, on all nodes together, that the environment asks for."""
    return Cluster.from_environment().world_size


def rank_command(module: str, argv: list[str]) -> list[str]:
    """The command line that each rank runs."""
    # -P: a folder named flame in the working directory must not replace the running code.
    return [sys.executable, "-P", "-m", module, *argv]


def describe_launch(module: str, argv: list[str]) -> str:
    """What a launch would start, as comment lines for a dry run to print."""
    cluster = Cluster.from_environment()
    ranks = f"{cluster.nodes} node(s) x {cluster.ranks_per_node} rank(s)"
    argv = without_flag(argv, "--job.dry_run")
    command = shlex.join(rank_command(module, argv)).replace("\n", "\n# ")
    return f"# {ranks}, each running:\n# {command}"


def _settings(config: JobConfig, cluster: Cluster) -> dict[str, str]:
    """The settings that all nodes must agree on, as digests, since they may hold secrets."""
    values: dict[str, object] = {"NNODE": cluster.nodes, "NGPU": cluster.ranks_per_node}
    values["[[stages]]"] = [(stage.name, stage.changes) for stage in config.stages]
    values |= by_dotted_key(to_dict(config))
    del values["job.config_file"]
    return {key: hashlib.sha256(ascii(value).encode()).hexdigest() for key, value in values.items()}


def _import_torch_quietly() -> None:
    """Import torch so that its store prints no C++ stack trace for each lost connection."""
    variable = "TORCH_CPP_LOG_LEVEL"
    if variable not in os.environ:
        os.environ[variable] = "FATAL"
        import torch  # noqa: F401

        del os.environ[variable]


@dataclass
class _Launch:
    """One node's launcher, from the meeting of the nodes to the exit status."""

    config: JobConfig
    cluster: Cluster
    command: list[str]
    requests: Requests
    run_folder: Path | None
    deadline: float | None
    # What the launch keeps until its end.
    held: contextlib.ExitStack
    warm: WarmProcess | None
    nodes: Nodes = field(default_factory=Nodes)
    lock: int | None = None
    ranks_store: Any = None
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def speaks(self) -> bool:
        """Whether this node prints failures. Under SLURM all share a log, so only node 0 does."""
        return self.nodes.rank == 0 or "SLURM_STEP_ID" not in os.environ

    def common_environment(self) -> dict[str, str]:
        """The variables that a rank's libraries may read as they are imported."""
        paths = [*import_paths(), "" if is_installed() else str(ROOT), os.getenv("PYTHONPATH", "")]
        return {
            "OMP_NUM_THREADS": str(max(1, usable_cores() // self.cluster.ranks_per_node)),
            "PYTHONUNBUFFERED": "1",
            **allocator_environment(),
            **os.environ,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            TRACE_SIZE_VARIABLE: str(self.config.comm.trace_buf_size),
        }

    def environments(self, port: int, restarts: int) -> list[dict[str, str]]:
        """The environment of each rank on this node, with the variables that torchrun would set."""
        local = self.cluster.ranks_per_node
        shared = {
            **self.common_environment(),
            "MASTER_ADDR": self.cluster.address,
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(self.cluster.world_size),
            "LOCAL_WORLD_SIZE": str(local),
            "GROUP_RANK": str(self.nodes.rank),
            "GROUP_WORLD_SIZE": str(self.nodes.count),
            LAUNCH_VARIABLE: self.name,
            RESTART_VARIABLE: str(restarts),
            _HOSTED_STORE_VARIABLE: str(self.nodes.count > 1),
        }
        if self.deadline is not None:
            shared[DEADLINE_VARIABLE] = str(self.deadline)
        first = self.nodes.rank * local
        return [{**shared, "RANK": str(first + n), "LOCAL_RANK": str(n)} for n in range(local)]

    def take_folder(self) -> None:
        if self.run_folder is not None and self.lock is None:
            self.lock = self.held.enter_context(lock_run_folder(self.run_folder))
            self.open_log(self.run_folder)
            self.held.enter_context(reporting(self.config))

    def prepare(self) -> None:
        """On node 0: lock the run folder, and tell all nodes the port of the ranks' store."""
        try:
            self.take_folder()
            self.nodes.send({"port": self.ranks_port(), "launch": self.name})
        except FlameError as error:
            self.nodes.send({"refused": asdict(Failure.of(error))})

    def ranks_port(self) -> int:
        """The ranks' MASTER_PORT. With several nodes, this launcher hosts their store there."""
        if self.nodes.count == 1:
            return self.held.enter_context(reserved_port(self.cluster.port))
        from torch.distributed import TCPStore

        # Here it spares rank 0 a socket for each rank. A new one holds no earlier attempt's keys.
        self.ranks_store = TCPStore("localhost", 0, is_master=True)
        return self.ranks_store.port

    def open_log(self, run_folder: Path) -> None:
        colour = not self.config.metrics.disable_color_printing
        try:
            setup_logging(run_folder / "logs" / "launcher.log", colour=colour)
        except OSError as error:
            raise FlameError(f"Cannot write to {run_folder / 'logs'}: {error.strerror}.") from None

    def attempt(self, restarts: int) -> Outcome:
        """Start this node's ranks once node 0 is ready, and wait for the ranks of all nodes."""
        if self.nodes.rank == 0:
            self.prepare()
        while (start := self.nodes.receive()) is None:
            if self.requests.interrupts > 1:
                return Outcome(Failure.of(KeyboardInterrupt()))
            time.sleep(TICK_SECONDS)
        if "port" not in start:
            return Outcome(lost(start["lost"]) if "lost" in start else Failure(**start["refused"]))
        self.name = start["launch"]
        if self.warm:
            common = self.common_environment()
            self.warm.start({name: common[name] for name in common.keys() - {SHOWN_VARIABLE}})
        # After a second Ctrl-C, new processes stand in, which are ended at once.
        while (warm := self.warm) and not warm.is_ready(TICK_SECONDS):
            if self.requests.interrupts > 1:
                self.warm = None
        environments, comm = self.environments(start["port"], restarts), self.config.comm
        local = LocalRanks(self.command, environments, comm, self.run_folder, self.lock, warm)
        return Attempt(
            local, self.nodes, self.requests, resumable=self.run_folder is not None
        ).wait()

    def explain(self, failure: Failure) -> Failure:
        """The failure, with a line added that says where to look for its cause."""
        if self.run_folder is None or failure.kind not in ("killed", "hang", "crash"):
            return failure
        where = f"Each rank's log and stack is in {self.run_folder / 'logs'}"
        if "Timed out waiting" in failure.message:
            where = (
                "It waited for another rank for longer than comm.train_timeout_seconds, or "
                f"comm.init_timeout_seconds before the first step.\n{where}"
            )
        return dataclasses.replace(failure, message=f"{failure.message}\n{where}")

    def meet_other_nodes(self) -> None:
        _import_torch_quietly()
        from flame.launch.nodes import meet

        settings = _settings(self.config, self.cluster)
        nodes = meet(self.cluster, settings, self.config.comm, lambda: self.requests.cancelled)
        self.nodes = self.held.enter_context(contextlib.closing(nodes))

    def attempt_with_restarts(self) -> Outcome:
        """The last attempt's outcome. All nodes get the same ones, so they restart together."""
        most = self.config.job.max_restarts if self.run_folder else 0
        outcome = self.attempt(0)
        for restart in range(1, most + 1):
            if not (outcome.failure and outcome.may_restart):
                break
            record_failure(outcome.failure, f"Restart {restart} of {most}.")
            if self.speaks:
                cause = self.explain(outcome.failure).message
                logger.warning("%s\nRestart %d of %d.", cause, restart, most)
            outcome = self.attempt(restart)
        return outcome

    def run(self) -> int:
        try:
            if self.cluster.nodes > 1:
                self.meet_other_nodes()
            outcome = self.attempt_with_restarts()
        except Unreachable as error:  # A node never came.
            outcome = Outcome(Failure.of(error))
            if self.cluster.node_rank == 0:
                with contextlib.suppress(FlameError):
                    self.take_folder()
        if failure := outcome.failure:
            # Node 0 records events, and its neighbour the one that node 0 cannot.
            stands_in = (
                self.nodes.rank == 1 and self.nodes.has_lost_first and failure.kind == "lost"
            )
            with recording_events(self.config.job, stands_in and self.run_folder is not None):
                record_failure(failure)
            if self.speaks or failure.kind in ("lost", "interrupt"):
                report_failure(self.explain(failure))
            if failure.kind in ("lost", "outage") and RETRY_FILE_VARIABLE in os.environ:
                with contextlib.suppress(OSError):
                    Path(os.environ[RETRY_FILE_VARIABLE]).touch()
            return failure.status
        status = EXIT_STOPPED if outcome.stopped_early else 0
        log_to_file(logging.INFO, f"The ranks ended with status {status}.")
        return status


def launch(
    config: JobConfig,
    module: str,
    argv: list[str],
    *,
    training: bool = False,
    requests: Requests | None = None,
    warm: WarmProcess | None = None,
) -> int:
    """Run `python -m MODULE ARGV` on each rank of this node, and return the job's exit status.

    With `training`, the launch owns the run folder and can be resumed: it takes the lock, keeps
    logs, restarts, and lets the ranks save on a signal. A caller that catches signals itself, as a
    sweep does, passes its `requests`. With `warm`, the ranks are forked from that process.
    """
    limit = config.job.time_limit_seconds()
    deadline = None if limit is None else time.time() + limit
    cluster = Cluster.from_environment()
    if warning := unused_nodes_warning():
        logger.warning("%s", warning)
    config = patient_timeouts(config, cluster.world_size)
    run_folder = Path(config.job.dump_folder) if training else None
    command = rank_command(module, argv)
    allow_many_open_files()
    with contextlib.ExitStack() as held:
        requests = requests or held.enter_context(catching_signals())
        if os.environ.get("SLURM_NODEID", "0") == "0":  # Under srun, all nodes share one log.
            announce_start(cluster.world_size, run_folder)
        return _Launch(config, cluster, command, requests, run_folder, deadline, held, warm).run()
