"""Launchers that meet. Each is a thread here, so all but node 0 are given their numbers."""

import socket
import threading
from contextlib import closing

import pytest
from torch.distributed import TCPStore

from flame.config.launch import CommConfig
from flame.data.threads import in_background
from flame.errors import FlameError, UserError
from flame.launch.cluster import Cluster
from flame.launch.nodes import Channel, meet
from tests.launch.support import wait_until
from tests.support.ranks import free_port


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def come(port):
    """Starts a launcher's wait, which ends with the test."""
    over = threading.Event()

    def come(node, count=2, seconds=300, cancelled=lambda: False):
        cluster = Cluster(count, 1, node, "127.0.0.1", port)
        comm = CommConfig(init_timeout_seconds=seconds)
        return in_background(lambda: meet(cluster, {}, comm, lambda: over.is_set() or cancelled()))

    yield come
    over.set()


def numbers(*launchers):
    met = [launcher.result() for launcher in launchers]
    for nodes in sorted(met, key=lambda nodes: -nodes.rank):
        nodes.close()
    return [nodes.rank for nodes in met]


def wait_for_greetings(port, count):
    channel, seen = Channel(TCPStore("127.0.0.1", port), "greetings"), []
    wait_until(lambda: seen.extend(channel.read_new()) or len(seen) == count)


@pytest.fixture
def dns(monkeypatch):
    """A resolver that knows no name until `answers` is set."""
    asked, answers, resolve = [], threading.Event(), socket.getaddrinfo

    def getaddrinfo(*arguments, **options):
        if answers.is_set():
            return resolve(*arguments, **options)
        asked.append(threading.get_ident())
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return asked, answers


def test_a_master_that_is_not_in_dns_yet_is_waited_for(come, dns):
    asked, answers = dns
    launchers = [come(0), come(1)]
    wait_until(lambda: len(set(asked)) == 2)
    answers.set()
    assert numbers(*launchers) == [0, 1]


def test_a_master_that_dns_never_knows_is_reported(come, dns):
    with pytest.raises(FlameError, match=r"DNS had no address for 127\.0\.0\.1"):
        come(1, seconds=1).result()


def test_a_launcher_that_gives_up_leaves_its_number_to_another(come, port):
    cancelled = threading.Event()
    first, leaving = come(0, count=3), come(1, count=3, cancelled=cancelled.is_set)
    wait_for_greetings(port, 1)
    cancelled.set()
    assert "No rank had started" in str(leaving.exception())
    wait_for_greetings(port, 2)
    assert numbers(first, come(1, count=3), come(2, count=3)) == [0, 1, 2]


def test_two_launchers_with_one_number_are_refused(come):
    for launcher in [come(0, count=3), come(1, count=3), come(1, count=3)]:
        with pytest.raises(UserError, match="Two launchers have NODE_RANK=1"):
            launcher.result()


def test_a_replaced_pod_waits_for_the_next_start_of_the_job(come, port):
    launchers = [come(0), come(1)]
    with closing(launchers[0].result()), closing(launchers[1].result()):
        replacement = come(1)
        wait_for_greetings(port, 2)

    def is_closed():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port))

    wait_until(is_closed)
    assert numbers(come(0), replacement) == [0, 1]


def test_a_health_check_on_the_port_does_no_harm(come, port):
    first = come(0)

    def probe():
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return client.send(b"GET / HTTP/1.0\r\n\r\n")

    wait_until(probe)
    assert numbers(first, come(1)) == [0, 1]


def test_another_server_on_the_port_is_a_mistake_on_node_0_and_a_timeout_on_others(come, port):
    with socket.create_server(("", port)):
        with pytest.raises(UserError, match="Choose another MASTER_PORT"):
            come(0).result()
        with pytest.raises(FlameError, match="No launcher answered"):
            come(1, seconds=1).result()


def test_a_launcher_hosts_the_meeting_once_another_server_has_left_the_port(come, port):
    with socket.create_server(("", port)) as other:
        first = come(None, seconds=60)
        # The launcher's probe, and then torch's client, which waits for an answer.
        clients = [other.accept()[0] for _ in range(2)]
    for client in clients:
        client.close()
    assert numbers(first, come(1, seconds=60)) == [0, 1]
