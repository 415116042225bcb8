"""torch's elastic agent, which numbers the ranks of all nodes and starts them again."""

from collections.abc import Callable
from typing import Any

from torch.distributed import DistError
from torch.distributed.elastic.agent.server import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous import RendezvousGracefulExitError
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from flame.launch.attempt import Attempt, Outcome, lost
from flame.launch.cluster import Cluster
from flame.launch.nodes import TICK_SECONDS, Nodes

# Takes this node's global ranks, and how the earlier attempts ended.
Start = Callable[[list[int], list[Outcome]], Attempt]


class _Agent(SimpleElasticAgent):
    """torchrun's own subclass kills a node's ranks as soon as one exits with anything but 0."""

    def __init__(self, spec: WorkerSpec, start: Start) -> None:
        super().__init__(spec)
        self.outcomes: list[Outcome] = []
        self._start = start
        self._attempt: Attempt | None = None

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        ranks = [worker.global_rank for worker in worker_group.workers]
        self._attempt = self._start(ranks, self.outcomes)
        return dict(enumerate(ranks))

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        """All nodes get the same outcome, so they restart together and count alike."""
        if self._attempt is None or (outcome := self._attempt.poll()) is None:
            return RunResult(WorkerState.HEALTHY)
        self.outcomes.append(outcome)
        if outcome.may_restart:
            return RunResult(WorkerState.FAILED)
        raise RendezvousGracefulExitError

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        if self._attempt is not None:
            self._attempt.close()


def run_agent(
    cluster: Cluster, nodes: Nodes, start: Start, *, max_restarts: int, timeout: int
) -> Outcome:
    """Returns how the last attempt ended."""
    address = cluster.address if nodes.rank else "localhost"
    port = cluster.port if nodes.count > 1 else 0
    spec = WorkerSpec(
        role="flame",
        local_world_size=cluster.ranks_per_node,
        rdzv_handler=StaticTCPRendezvous(address, port, nodes.rank, nodes.count, "agent", timeout),
        entrypoint="flame",
        max_restarts=max_restarts,
        monitor_interval=TICK_SECONDS,
    )
    agent = _Agent(spec, start)
    try:
        agent.run()
    except DistError:
        return Outcome(lost("another node"))
    return agent.outcomes[-1]
