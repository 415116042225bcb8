"""Joining the other ranks, and exchanging Python values and errors with them over gloo."""

import logging
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from huggingface_hub import constants as hub_constants

from flame.checkpoint.ranks import Busy, any_is_busy, heartbeat
from flame.config.launch import CommConfig
from flame.config.layout import Layout
from flame.engine.process import (
    allow_many_open_files,
    calm_gloo_threads,
    launched_ranks,
    tune_allocators,
)
from flame.errors import FlameError, UserError
from flame.parallel.mesh import Mesh
from flame.parallel.precision import gpus_without_bfloat16, without_bfloat16
from flame.torch_compat import set_group_timeout, use_one_gloo_worker

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"


class World:
    """This rank among the others: its number, its device, and ways to agree with them.

    Outside a launcher it is alone. All ranks call each method together, unless it only sets
    timeouts.
    """

    def __init__(self, comm: CommConfig, is_stopping: Callable[[], bool] = lambda: False) -> None:
        tune_allocators()
        allow_many_open_files()
        self.is_stopping = is_stopping
        self._comm = comm
        self.device = _own_device()
        self.host_timeout = timedelta(seconds=comm.host_timeout_seconds)
        self._timeout = timeout = timedelta(seconds=comm.init_timeout_seconds)
        if self.device.type == "cpu":  # Beside NCCL, gloo carries no DTensors.
            use_one_gloo_worker()
        if not dist.is_initialized():
            _join(self.device, timeout)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        if self.rank:  # It costs each process a call of the hub's API, which has a quota.
            hub_constants.HF_HUB_DISABLE_TELEMETRY = True
        # The one group of all ranks on the host: each gloo group costs a socket for each member.
        # Its timeout is for a rank that is silent in start-up, a save or the export.
        self.host: Any = dist.new_group(backend="gloo", timeout=self.host_timeout)
        self._watched: list[Any] = [dist.group.WORLD]
        self._meshes: dict[Layout, Mesh] = {}
        gpus_without_bfloat16.update(*self.share(without_bfloat16(self.device)))

    def mesh(self, layout: Layout) -> Mesh:
        """The device mesh of a layout. Stages share it, as its groups keep device memory."""
        if layout not in self._meshes:
            self._meshes[layout] = Mesh(layout, self.device)
        self.watch(self._meshes[layout].groups)
        return self._meshes[layout]

    def watch(self, groups: Iterable[dist.ProcessGroup]) -> None:
        """Put groups under the comm timeouts, beginning with the long one of the first step."""
        self._watched += [group for group in groups if group not in self._watched]
        self.lengthen_timeouts()

    def lengthen_timeouts(self) -> None:
        self._set_timeouts(self._comm.init_timeout_seconds)

    def shorten_timeouts(self) -> None:
        """After the first step: once all ranks have got there, use the timeout of training."""
        # One rank's first step may still be compiling.
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        self.meet()
        self._set_timeouts(self._comm.train_timeout_seconds)

    def _set_timeouts(self, seconds: int) -> None:
        self._timeout = timedelta(seconds=seconds)
        for group in self._watched:
            set_group_timeout(group, self._timeout)

    def meet(self) -> None:
        """Wait for all ranks, for no longer than the comm timeout."""
        self.gather([0])

    def gather(self, numbers: Sequence[int]) -> np.ndarray:
        """Every rank's integers, a row for each. The comm timeout ends a wait for a hung rank."""
        return self.start_gather(numbers)()

    def start_gather(self, numbers: Sequence[int]) -> Callable[[], np.ndarray]:
        """`gather` in the background. Returns a function that waits for the result."""
        own = np.array(numbers, dtype=np.int64)
        if self.host.size() == 1:
            return lambda: own[None]
        rows = torch.empty(self.host.size(), len(own), dtype=torch.int64)
        work = self.host.allgather(list(rows), torch.from_numpy(own), self._timeout)

        def result() -> np.ndarray:
            work.wait()
            return rows.numpy()

        return result

    def share(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.host)
        return values

    def together(self, work: Callable[[], Result]) -> Result:
        """Do work that has no collectives, and wait for all ranks' however long it takes.

        If it fails on any rank, all raise the error of the lowest such rank.
        """
        error = None
        with heartbeat(self.host, lambda: any_is_busy(self.share(Busy))):
            try:
                result = work()
            except FlameError as own:
                error = own
        while any_is_busy(errors := self.share(error)):
            pass  # Each round waits for the next heartbeat.
        errors[self.rank] = error  # The copy has lost its traceback.
        if first := next(filter(None, errors), None):
            raise first
        return result

    def from_first(self, work: Callable[[], Result]) -> Result:
        """The result of work that only rank 0 does, on every rank."""
        parcel: list[Any] = [self.together(work if self.rank == 0 else lambda: None)]
        if self.size > 1:
            dist.broadcast_object_list(parcel, 0, group=self.host, device=torch.device("cpu"))
        return parcel[0]

    def on_first(self, work: Callable[[], object]) -> None:
        """Do work on rank 0 while the others wait. If it fails, all raise that error."""
        self.together(work if self.rank == 0 else lambda: None)


def _join(device: torch.device, timeout: timedelta) -> None:
    """Meet the other ranks, and make torch's default process group."""
    store: dist.Store = dist.HashStore()
    rank, size = 0, 1
    if launched_ranks() > 1:
        if device.type == "cpu":
            calm_gloo_threads()
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        store = dist.PrefixStore("flame", store)  # torchrun's agent has keys there too.
        choose_gloo_interface(store, rank, size)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)


def _own_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, visible = int(os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= visible:
        raise UserError(f"This node has more ranks than its {visible} visible GPUs. Lower NGPU.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Point gloo at a network interface that the other nodes reach, unless the user has named one.

    By itself gloo listens on what the host's name resolves to, which is often 127.0.1.1 or a
    container's address. All ranks call this, before any group exists.
    """
    own = _address_towards(os.environ["MASTER_ADDR"])
    store.set(f"address/{rank}", own)
    interfaces = psutil.net_if_addrs()
    if given := os.environ.get(INTERFACE_VARIABLE):
        if unknown := set(given.split(",")) - interfaces.keys():
            raise UserError(
                f"{INTERFACE_VARIABLE} names {', '.join(sorted(unknown))}, but "
                f"{socket.gethostname()} has {', '.join(interfaces)}. Name one of those in full, "
                "or unset it to have flame choose."
            )
        return
    if not own:
        # The master reaches itself over loopback, so it takes its route to another node.
        others = (store.get(f"address/{other}").decode() for other in reversed(range(size)))
        if not (other := next(filter(None, others), "")):
            return  # All ranks are on this host.
        own = _address_towards(other)
    # gloo takes an interface's first address, so a name that gives the right one is better.
    if _addresses_of(socket.gethostname())[:1] == [own]:
        return
    for name, addresses in interfaces.items():
        if any(each.address == own for each in addresses):
            logger.info("The nodes' host traffic goes over %s (%s).", name, own)
            os.environ[INTERFACE_VARIABLE] = name
            return


def _address_towards(host: str) -> str:
    """The address from which this host reaches `host`. Empty if `host` is this one."""
    # IPv4 first, as gloo has it.
    for address in sorted(_addresses_of(host), key=lambda address: ":" in address):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # This picks a route, and sends nothing.
            own = probe.getsockname()[0]
            return "" if own == address or ip_address(own).is_loopback else own
    return ""


def _addresses_of(host: str) -> list[str]:
    try:
        return [str(each[4][0]) for each in socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        return []
