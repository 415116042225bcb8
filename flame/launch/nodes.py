"""How the launchers of several nodes meet and talk.

The launcher that can listen on MASTER_ADDR:MASTER_PORT is node 0. The others connect to it, and
it passes each JSON line on to the rest. An open connection also shows that a node is alive, which
a key-value store would not.
"""

import contextlib
import ipaddress
import json
import logging
import select
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from flame.errors import FlameError, UserError
from flame.launch.cluster import Cluster

Message = dict[str, Any]
LONGEST_MESSAGE = 1 << 20

logger = logging.getLogger(__name__)


class _Link:
    """A connection to another launcher."""

    def __init__(self, connection: socket.socket, name: str = "") -> None:
        self.connection, self.name, self.unread = connection, name, b""
        connection.settimeout(60)
        # A node that loses power closes nothing; probes find that out within two minutes.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, message: Message) -> None:
        with contextlib.suppress(OSError):  # The next read reports the loss.
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def read(self) -> list[Message] | None:
        """The messages that have arrived, or None if the peer has gone or is no launcher."""
        try:
            received = self.connection.recv(65536)
            *lines, self.unread = (self.unread + received).split(b"\n")
            messages = [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            return None
        well_formed = all(isinstance(message, dict) for message in messages)
        return messages if received and well_formed and len(self.unread) < LONGEST_MESSAGE else None


def _readable(sources: list[Any], timeout: float) -> list[Any]:
    # poll, because select cannot watch the descriptors of a thousand nodes.
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    ready = {descriptor for descriptor, _ in poller.poll(timeout * 1000)}
    return [source for source in sources if source.fileno() in ready]


class Nodes:
    """Every message sent reaches every node, the sender included."""

    def __init__(self, rank: int = 0, count: int = 1, links: list[_Link] | None = None) -> None:
        self.rank, self.count, self.links = rank, count, links or []
        self.inbox: deque[Message] = deque()

    def send(self, message: Message, source: _Link | None = None) -> None:
        self.inbox.append(message)
        for link in self.links:
            if link is not source:
                link.send(message)

    def receive(self, timeout: float) -> Message | None:
        """The next message. A node that has gone gives {"lost": its name}."""
        for link in _readable(self.links, 0 if self.inbox else timeout):
            messages = link.read()
            if messages is None:
                self.links.remove(link)
                link.connection.close()
                messages = [{"lost": link.name}]
            for message in messages:
                self.send(message, source=link)
        return self.inbox.popleft() if self.inbox else None

    def close(self) -> None:
        """Node 0 leaves first, so that it has had its say before a scheduler ends the job."""
        deadline = time.monotonic() + 2
        while self.rank > 0 and self.links and time.monotonic() < deadline:
            self.receive(0.1)
        for link in self.links:
            link.connection.close()


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _listen(cluster: Cluster) -> socket.socket | None:
    """The meeting point, if it is on this host and no other launcher has opened it."""
    try:
        family, _, _, _, place = socket.getaddrinfo(cluster.address, 0, type=socket.SOCK_STREAM)[0]
        if cluster.node_rank is None:
            socket.create_server(place, family=family).close()
        # A host may resolve its own name to a loopback address that other nodes cannot reach.
        host = str(place[0]) if _is_loopback(cluster.address) else ""
        return socket.create_server((host, cluster.port), family=family, backlog=cluster.nodes + 8)
    except OSError as error:
        if cluster.node_rank is None:
            return None
        raise UserError(
            f"Node 0 cannot listen on {cluster.address}:{cluster.port}: {error.strerror}. "
            "Check MASTER_ADDR, or choose another MASTER_PORT."
        ) from None


def _disagreement(own: Message, other: Message, taken: set[int]) -> str | None:
    theirs = other["settings"]
    keys = [key for key, value in own["settings"].items() if theirs.get(key) != value]
    if keys:
        return (
            f"The launchers on {own['host']} and {other['host']} differ in {', '.join(keys)}. "
            "Give every node the same command, and every job its own MASTER_PORT."
        )
    if other.get("node") in taken:
        return f"Two launchers have NODE_RANK={other['node']}. Give each node its own."
    return None


def _is_greeting(message: Message) -> bool:
    return isinstance(message.get("settings"), dict) and isinstance(message.get("host"), str)


def _gather(
    listener: socket.socket, cluster: Cluster, greeting: Message, check: Callable[[str], None]
) -> Nodes:
    strangers: list[_Link] = []
    members: dict[_Link, Message] = {}
    with contextlib.ExitStack() as on_failure:
        while len(members) < cluster.nodes - 1:
            check(f"Only {len(members) + 1} of {cluster.nodes} nodes came to")
            for source in _readable([listener, *strangers, *members], 0.1):
                if source is listener:
                    strangers.append(_Link(on_failure.enter_context(listener.accept()[0])))
                    continue
                messages = source.read()
                if messages == []:
                    continue
                if members.pop(source, None) is None:
                    strangers.remove(source)
                if not messages or not _is_greeting(messages[0]):
                    source.connection.close()
                    continue
                taken = {0, *(member.get("node") or 0 for member in members.values())}
                if len(members) == cluster.nodes - 1:
                    source.send({"refused": f"More than NNODE={cluster.nodes} launchers came."})
                elif refusal := _disagreement(greeting, messages[0], taken):
                    for link in (source, *members):
                        link.send({"refused": refusal})
                    raise UserError(refusal)
                else:
                    members[source] = messages[0]
        on_failure.pop_all()
    for link in strangers:
        link.connection.close()
    unclaimed = sorted(set(range(1, cluster.nodes)) - {m.get("node") for m in members.values()})
    # Neighbours by name tend to be neighbours on the network.
    for link, member in sorted(members.items(), key=lambda item: item[1]["host"]):
        rank = member.get("node") or unclaimed.pop(0)
        link.name = f"node {rank} ({member['host']})"
        link.send({"node": rank})
    return Nodes(0, cluster.nodes, list(members))


def _join(cluster: Cluster, greeting: Message, check: Callable[[str], None]) -> Nodes | None:
    try:
        connection = socket.create_connection((cluster.address, cluster.port), timeout=5)
    except OSError:
        return None
    # With nobody listening, a port in the ephemeral range can connect to itself.
    if connection.getsockname() == connection.getpeername():
        connection.close()
        return None
    nodes = Nodes(1, cluster.nodes, [_Link(connection, f"node 0 ({cluster.address})")])
    nodes.links[0].send(greeting)
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        while (answer := nodes.receive(0.1)) is None:
            check(f"Not all {cluster.nodes} nodes came to")
        if "refused" in answer:
            raise UserError(answer["refused"])
        if "node" not in answer:
            return None
        on_failure.pop_all()
    nodes.rank = answer["node"]
    return nodes


def meet(
    cluster: Cluster, settings: dict[str, str], timeout: float, cancelled: Callable[[], bool]
) -> Nodes:
    """Wait for all nodes, and check that they have the same `settings`."""
    if cluster.nodes == 1:
        return Nodes()
    place = f"{cluster.address}:{cluster.port}"
    deadline = time.monotonic() + timeout
    greeting = {"host": socket.gethostname(), "node": cluster.node_rank, "settings": settings}

    def check(problem: str) -> None:
        if cancelled():
            raise FlameError("Stopped while waiting for the other nodes. No rank had started.")
        if time.monotonic() > deadline:
            raise FlameError(
                f"{problem} {place} within {timeout:g} s. Start the same command on every node, "
                "check MASTER_ADDR and MASTER_PORT, or raise comm.init_timeout_seconds."
            )

    logger.info("Waiting for %d nodes at %s", cluster.nodes, place)
    while True:
        if not cluster.node_rank and (listener := _listen(cluster)):
            with listener:
                return _gather(listener, cluster, greeting, check)
        if nodes := _join(cluster, greeting, check):
            return nodes
        check("No launcher answered at")
        time.sleep(0.2)
