"""How the launchers of several nodes find each other, compare their settings and get numbers.

The launcher that can open a c10d store at MASTER_ADDR:MASTER_PORT is node 0. torch's own dynamic
rendezvous would not do: it ignores NODE_RANK, and may put rank 0 on another node than that.
"""

import json
import logging
import socket
import threading
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta

from torch.distributed import DistError, TCPStore

from flame.config.launch import CommConfig
from flame.data.threads import in_background
from flame.errors import FlameError, Unreachable, UserError
from flame.launch.cluster import Cluster
from flame.launch.nodes import POLL_SECONDS, TICK_SECONDS, Channel, Message, SeveralNodes, leave

# The key of node 0's answer: the greetings in the order of the nodes, or a refusal.
_ANSWER = "answer"

logger = logging.getLogger(__name__)


def _disagreement(first: Message, other: Message, taken: set[int]) -> str | None:
    theirs = other["settings"]
    keys = [key for key, value in first["settings"].items() if theirs.get(key) != value]
    if keys:
        return (
            f"The launchers on {first['host']} and {other['host']} differ in {', '.join(keys)}. "
            "Give every node the same command, and every job its own MASTER_PORT."
        )
    if other["node"] in taken:
        return f"Two launchers have NODE_RANK={other['node']}. Give each node its own."
    return None


def _in_order(greetings: list[Message]) -> list[Message]:
    """Nodes without a number fill the gaps. Neighbours by name tend to be so on the network."""
    fixed = {each["node"]: each for each in greetings if each["node"] is not None}
    others = iter(sorted((g for g in greetings if g["node"] is None), key=lambda g: g["host"]))
    ordered = [fixed.get(node) or next(others) for node in range(len(greetings))]
    return [{"id": each["id"], "host": each["host"]} for each in ordered]


class _Meeting:
    def __init__(self, cluster: Cluster, settings: dict[str, str], comm: CommConfig) -> None:
        self.cluster, self.comm = cluster, comm
        self.timeout = timedelta(seconds=comm.init_timeout_seconds)
        self.greeting: Message = {"id": uuid.uuid4().hex, "host": socket.gethostname()}
        self.greeting |= {"node": cluster.node_rank, "settings": settings}
        self.given_up = threading.Event()
        self.problem = "No launcher answered at"

    def attend(self) -> SeveralNodes | None:
        """None once it has been given up."""
        while not self.given_up.is_set():
            try:
                store = self._open_store()
                return self._join() if store is None else self._gather(store)
            except socket.gaierror:  # Kubernetes names a pod only once it runs.
                self.problem = "DNS had no address for"
            except (OSError, DistError):
                self.problem = "No launcher answered at"
            self.given_up.wait(POLL_SECONDS)
        return None

    def _open_store(self) -> TCPStore | None:
        """If the meeting point is on this host, and no other launcher has opened it."""
        address, port, node = self.cluster.address, self.cluster.port, self.cluster.node_rank
        if node:
            return None
        family, _, _, _, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        try:
            if node is None:
                socket.create_server(place, family=family).close()
            # The agent's rendezvous opens it again.
            return TCPStore("localhost", port, None, True, self.timeout, multi_tenant=True)
        except (OSError, DistError):
            if node is None:
                return None
            raise UserError(
                f"Node 0 cannot listen on port {port}. Choose another MASTER_PORT."
            ) from None

    def _gather(self, store: TCPStore) -> SeveralNodes | None:
        greetings, count = Channel(store, "greetings"), self.cluster.nodes
        members = {self.greeting["id"]: self.greeting | {"node": 0}}
        while len(members) < count:
            self.problem = f"Only {len(members)} of {count} nodes came to"
            if self.given_up.wait(TICK_SECONDS):
                return None
            for greeting in greetings.read_new():
                # A second greeting takes back the first.
                if members.pop(greeting["id"], None) or len(members) == count:
                    continue
                taken = {member["node"] for member in members.values()} - {None}
                if refusal := _disagreement(self.greeting, greeting, taken):
                    store.set(_ANSWER, json.dumps({"refused": refusal}))
                    leave(store, wait_for=len(members))
                    raise UserError(refusal)
                members[greeting["id"]] = greeting
        store.set(_ANSWER, json.dumps({"nodes": _in_order(list(members.values()))}))
        return self._read_answer(store)

    def _join(self) -> SeveralNodes | None:
        # torch's own wait for a server cannot be interrupted, and does not say what is wrong.
        with socket.create_connection((self.cluster.address, self.cluster.port), 5) as probe:
            # With nobody listening, a port in the ephemeral range can connect to itself.
            if probe.getsockname() == probe.getpeername():
                raise ConnectionRefusedError
        store = TCPStore(self.cluster.address, self.cluster.port, None, False, self.timeout)
        greetings = Channel(store, "greetings")
        greetings.post(self.greeting)
        self.problem = f"Not all {self.cluster.nodes} nodes came to"
        while not (store.check([_ANSWER]) and (nodes := self._read_answer(store))):
            if self.given_up.wait(POLL_SECONDS):
                greetings.post(self.greeting)
                return None
        return nodes

    def _read_answer(self, store: TCPStore) -> SeveralNodes | None:
        answer = json.loads(store.get(_ANSWER))
        if "refused" in answer:
            leave(store)
            raise UserError(answer["refused"])
        hosts = [node["host"] for node in answer["nodes"]]
        for rank, node in enumerate(answer["nodes"]):
            if node["id"] == self.greeting["id"]:
                return SeveralNodes(store, rank, hosts, self.comm.train_timeout_seconds)
        # A pod that has been replaced finds the job that it was part of, until that one ends.
        self.problem = "A job that has all its nodes did not leave"
        return None


def meet(
    cluster: Cluster, settings: dict[str, str], comm: CommConfig, cancelled: Callable[[], bool]
) -> SeveralNodes:
    """Wait for all nodes, and check that they have the same `settings`."""
    place, seconds = f"{cluster.address}:{cluster.port}", comm.init_timeout_seconds
    meeting, deadline = _Meeting(cluster, settings, comm), time.monotonic() + seconds
    logger.info("Waiting for %d nodes at %s", cluster.nodes, place)
    # On a thread, since a server that is no store may never answer.
    attending = in_background(meeting.attend)
    while futures.wait([attending], TICK_SECONDS).not_done:
        if cancelled() or time.monotonic() > deadline:
            meeting.given_up.set()
            futures.wait([attending], 2)
            break
    if attending.done() and (nodes := attending.result()):
        return nodes
    if cancelled():
        raise FlameError("Stopped while waiting for the other nodes. No rank had started.")
    raise Unreachable(
        f"{meeting.problem} {place} within {seconds} s. Start the same command on every node, "
        "check MASTER_ADDR and MASTER_PORT, or raise comm.init_timeout_seconds."
    )
