"""Messages between the launchers of a job's nodes, through torch's c10d store on node 0."""

import contextlib
import json
import math
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import Store

Message = dict[str, Any]
# How often a launcher looks at its ranks and its messages, and how often it asks the store.
TICK_SECONDS = 0.05
POLL_SECONDS = 0.2
# How long node 0 keeps the store open for nodes that have not yet read how the job ended.
LINGER_SECONDS = 10.0


class Channel:
    """A list of messages in the store. Every reader sees them in the same order."""

    def __init__(self, store: "Store", name: str) -> None:
        self._store, self._name, self._read = store, name, 0

    def post(self, message: Message) -> None:
        self._store.set(f"{self._name}/{self._store.add(self._name, 1)}", json.dumps(message))

    def read_new(self) -> list[Message]:
        first, self._read = self._read + 1, self._store.add(self._name, 0)
        keys = [f"{self._name}/{number}" for number in range(first, self._read + 1)]
        return [json.loads(text) for text in self._store.multi_get(keys)] if keys else []


def leave(store: "Store", wait_for: int = 0) -> None:
    """The store ends with node 0, which therefore waits for the others to have left."""
    deadline = time.monotonic() + LINGER_SECONDS
    with contextlib.suppress(RuntimeError):  # Node 0 may be gone before it has answered.
        left = store.add("left", 1)
        while left <= wait_for and time.monotonic() < deadline:
            time.sleep(TICK_SECONDS)
            left = store.add("left", 0)


class Nodes:
    """Every message sent reaches every node, the sender included. This one is alone."""

    def __init__(self, rank: int = 0, count: int = 1) -> None:
        self.rank, self.count = rank, count
        # A node that is silent for longer is announced to all, as {"lost": its name}.
        self.patience_seconds = math.inf
        self._inbox: deque[Message] = deque()

    def send(self, message: Message) -> None:
        self._inbox.append(message)

    def receive(self) -> Message | None:
        """The next message. Call it once a tick, until there is none."""
        return self._inbox.popleft() if self._inbox else None


class SeveralNodes(Nodes):
    """A thread talks to the store, whose calls never return if node 0 loses power.

    Silence is counted in polls and not by the clock, so a job that was suspended loses no node.
    """

    def __init__(self, store: "Store", rank: int, hosts: list[str], patience: float) -> None:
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
        return {"lost": f"node {node} ({self._hosts[node]})"}

    def _run(self, store: "Store") -> None:
        try:
            lost = self._exchange(store)
        except RuntimeError:
            self._inbox.append(self._lost(0))
        else:
            leave(store, self.count - 1 - lost if self.rank == 0 else 0)

    def _exchange(self, store: "Store") -> int:
        """Until closed. Each node watches the next one's heartbeat. Returns how many were lost."""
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
