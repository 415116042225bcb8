"""How the launchers of several nodes meet, and then exchange messages, through a c10d store.

The launcher that can open the store at MASTER_ADDR:MASTER_PORT is node 0. torch's own rendezvous
would not do: the static one needs NODE_RANK, and the dynamic one ignores it.
"""

import contextlib
import json
import logging
import math
import socket
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta

from torch.distributed import DistError, Store, TCPStore

from flame.config.launch import CommConfig
from flame.data.threads import in_background
from flame.errors import FlameError, Unreachable, UserError
from flame.launch.attempt import TICK_SECONDS, Message, Nodes
from flame.launch.cluster import Cluster

# How often a launcher asks the store for news.
POLL_SECONDS = 0.2
# How long node 0 keeps the store open for nodes that have not yet read how the job ended.
LINGER_SECONDS = 10.0
# How long a launcher that could host the store tries to join another's, before it looks again.
JOIN_SECONDS = 5.0
# The key of node 0's answer: the greetings in the order of the nodes, or a refusal.
_ANSWER = "answer"

logger = logging.getLogger(__name__)


class Channel:
    """A list of messages in the store. Every reader sees them in the same order."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._read = store, name, 0

    def post(self, message: Message) -> None:
        self._store.set(f"{self._name}/{self._store.add(self._name, 1)}", json.dumps(message))

    def read_new(self) -> list[Message]:
        first, self._read = self._read + 1, self._store.add(self._name, 0)
        keys = [f"{self._name}/{number}" for number in range(first, self._read + 1)]
        return [json.loads(text) for text in self._store.multi_get(keys)] if keys else []


def leave(store: Store, wait_for: int = 0) -> None:
    """Tell the store that this launcher is done, and wait for `wait_for` others to do so.

    Node 0 has to wait, because the store ends with its process.
    """
    deadline = time.monotonic() + LINGER_SECONDS
    with contextlib.suppress(RuntimeError):  # Node 0 may be gone before it has answered.
        left = store.add("left", 1)
        while left <= wait_for and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
            left = store.add("left", 0)


class SeveralNodes(Nodes):
    """The messages of a job on several nodes, and the heartbeats by which a lost node is noticed.

    A thread talks to the store, whose calls never return if node 0 loses power. Silence is counted
    in polls and not by the clock, so a job that was suspended loses no node.
    """

    def __init__(self, store: Store, rank: int, hosts: list[str], patience: float) -> None:
        super().__init__(rank, len(hosts))
        self.patience_seconds = patience
        self._hosts = hosts
        self._outbox: deque[Message] = deque()
        self._unanswered_seconds = 0.0
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(store,), daemon=True)
        self._thread.start()

    def send(self, message: Message) -> None:
        self._outbox.append(message)

    def receive(self) -> Message | None:
        if self._inbox:
            return self._inbox.popleft()
        self._unanswered_seconds += TICK_SECONDS
        if self._unanswered_seconds > self.patience_seconds:
            self._unanswered_seconds = 0.0
            return self._lost(0)
        return None

    def close(self) -> None:
        self._closing.set()
        self._thread.join(LINGER_SECONDS + 1)

    def _lost(self, node: int) -> Message:
        self.has_lost_first |= node == 0
        return {"lost": f"node {node} ({self._hosts[node]})"}

    def _run(self, store: Store) -> None:
        try:
            lost = self._exchange(store)
        except RuntimeError:
            self._inbox.append(self._lost(0))
        else:
            leave(store, self.count - 1 - lost if self.rank == 0 else 0)

    def _exchange(self, store: Store) -> int:
        """Pass messages and watch the next node until closed. Returns how many nodes were lost."""
        channel, watched = Channel(store, "messages"), (self.rank + 1) % self.count
        beats, silence, lost, is_last = 0, 0.0, 0, False
        while not is_last:
            is_last = self._closing.wait(POLL_SECONDS)
            store.add(f"beats/{self.rank}", 1)
            before, beats = beats, store.add(f"beats/{watched}", 0)
            silence = silence + POLL_SECONDS if beats == before else 0.0
            if silence > self.patience_seconds:
                silence = -math.inf  # Once is enough.
                self.send(self._lost(watched))
            while self._outbox:
                channel.post(self._outbox.popleft())
            messages = channel.read_new()
            lost += sum("lost" in message for message in messages)
            self._inbox.extend(messages)
            self._unanswered_seconds = 0.0
        return lost


def _disagreement(first: Message, other: Message, taken: set[int]) -> str | None:
    """Why a launcher cannot join node 0's job, or None if it can."""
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
    """The launchers in node order. Those without NODE_RANK fill the gaps, sorted by host name.

    Hosts with neighbouring names tend to be neighbours on the network.
    """
    fixed = {each["node"]: each for each in greetings if each["node"] is not None}
    others = iter(sorted((g for g in greetings if g["node"] is None), key=lambda g: g["host"]))
    ordered = [fixed.get(node) or next(others) for node in range(len(greetings))]
    return [{"id": each["id"], "host": each["host"]} for each in ordered]


class _Meeting:
    """One launcher's part in the rendezvous: node 0 gathers greetings, and the others send one."""

    def __init__(self, cluster: Cluster, settings: dict[str, str], comm: CommConfig) -> None:
        self.cluster, self.comm = cluster, comm
        self.timeout = timedelta(seconds=comm.init_timeout_seconds)
        self.join_timeout = self.timeout
        self.greeting: Message = {"id": uuid.uuid4().hex, "host": socket.gethostname()}
        self.greeting |= {"node": cluster.node_rank, "settings": settings}
        self.given_up = threading.Event()
        self.problem = "No launcher answered at"

    def attend(self) -> SeveralNodes | None:
        """Try until all nodes have met. Returns None if the wait is given up first."""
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
        """Host the store, and so become node 0. Returns None if that is another launcher's part."""
        address, port, node = self.cluster.address, self.cluster.port, self.cluster.node_rank
        if node:
            return None
        family, _, _, _, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        try:
            if node is None:
                socket.create_server(place, family=family).close()
                # torch's client retries until its timeout, even if the port has become free.
                self.join_timeout = timedelta(seconds=JOIN_SECONDS)
            return TCPStore("localhost", port, None, True, self.timeout)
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
        store = TCPStore(self.cluster.address, self.cluster.port, None, False, self.join_timeout)
        store.set_timeout(self.timeout)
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
