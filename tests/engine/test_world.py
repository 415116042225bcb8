"""What the ranks tell each other on the host, and what that costs them."""

import itertools
import json
import os
import resource
import signal
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from flame.checkpoint.folder import complete_steps
from flame.checkpoint.ranks import Ranks
from flame.config.launch import CommConfig
from flame.config.layout import Layout
from flame.config.loading import load_config
from flame.engine.process import launched_ranks
from flame.engine.run import run_job
from flame.engine.world import World
from flame.errors import UserError
from flame.metrics import slow_ranks as timer
from tests.launch.support import wait_until
from tests.support.jobs import capture_log, exported_weights, make_trainer, read_metrics, tiny_job
from tests.support.ranks import run_ranks


def on_ranks(ranks, function, *args):
    return run_ranks(ranks, function, *args, init_group=False)


def _run_with_a_slow_rank_1(argv):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))
    # Between two readings, this clock moves by a second on rank 0 and by three on rank 1.
    ticks = itertools.count()
    timer.time = type(
        "Clock", (), {"perf_counter": lambda: next(ticks) * (1, 3, 1)[dist.get_rank()]}
    )
    assert run_job(load_config(argv), lambda: False) == 0
    connected = [each for each in psutil.Process().net_connections() if each.raddr]
    return len(connected), resource.getrlimit(resource.RLIMIT_NOFILE)[0]


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    settings = {"checkpoint__async_mode": "async", "checkpoint__interval": 1}
    settings |= {"training__steps": 4, "metrics__log_freq": 2, "training__batch_size": 4}
    settings |= {"activation_checkpoint__mode": "full"}
    return folder / "run", on_ranks(3, _run_with_a_slow_rank_1, tiny_job(folder, **settings))


def test_a_rank_has_one_host_socket_for_each_other_and_may_open_many_files(three_ranks):
    # With the two of the group that trains, which on GPUs is NCCL's, and the one to the store.
    assert three_ranks[1][1:] == [(2 + 2 + 1, 4096)] * 2


def _gather_in_bursts():
    group = World(CommConfig()).mesh(Layout(tensor=launched_ranks())).tensor.get_group()
    own = torch.tensor([dist.get_rank() + 1.0])
    for _ in range(100 if group.size() == 1 else 5):
        wholes = [torch.zeros(group.size()) for _ in range(500)]
        for work in [group.allgather_into_tensor_coalesced([whole], [own]) for whole in wholes]:
            work.wait()
    return group._get_backend(own.device).options._threads, torch.stack(wholes).unique(dim=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_collectives_that_end_together_leave_the_heap_whole(ranks):
    # With torch's two workers a group, such bursts abort the process, though not every time.
    for workers, wholes in on_ranks(ranks, _gather_in_bursts):
        assert (workers, wholes.tolist()) == (1, [[1, 2][:ranks]])


def _own_gloo_group():
    World(CommConfig())
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._threads = [dist.ProcessGroupGloo.create_default_device()], 3
    return dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options).options._threads


def test_a_programs_own_gloo_group_keeps_its_options():
    assert on_ranks(1, _own_gloo_group) == [3]


def test_the_metrics_name_the_rank_that_computes_longest(three_ranks):
    lines = read_metrics(three_ranks[0])
    # The model has four blocks, and the last line covers two steps.
    assert lines[-1]["rank_compute_s"] == {"slowest_rank": 1, "slowest": 24, "median": 8}
    assert lines[-1]["rank_data_wait_s"].keys() == {"slowest_rank", "slowest", "median"}


def _step_alone(argv, flag):
    trainer = make_trainer(argv)
    loader, flag = trainer.dataloader, Path(flag)
    with closing(loader):
        # However slow this machine is, each batch is loaded by the time that it is asked for.
        loader._stream.wait = lambda seconds: True
        for _ in range(2):
            loader.next(lambda: False)
        if dist.get_rank() == 1:
            wait_until(flag.exists, seconds=60)
        third = loader.next(lambda: dist.get_rank() == 1)
        flag.touch()
        return third.data_hash, loader.next(lambda: False), json.dumps(loader.state())


def test_a_step_waits_for_no_other_rank_and_only_rank_0_gets_the_position(tmp_path):
    first, second = on_ranks(2, _step_alone, tiny_job(tmp_path), tmp_path / "rank 0 has its rows")
    assert first[0] == second[0] and first[1] is second[1] is None
    position = json.loads(first[2])
    assert (position["rows"], len(position["lane_states"]), second[2]) == (36, 12, "{}")


def _wait_for_a_rank_that_hangs(flag):
    world = World(CommConfig(train_timeout_seconds=1))
    world.shorten_timeouts()
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            world.start_gather([1])()
        flag.touch()
    wait_until(flag.exists, seconds=60)
    world.lengthen_timeouts()


def test_the_comm_timeout_holds_within_the_group_that_has_the_long_one(tmp_path):
    on_ranks(2, _wait_for_a_rank_that_hangs, tmp_path / "timed out")


# No ordinary wait comes near it, even on a busy machine.
HOST_TIMEOUT = 3


def slowly(work):
    def after_the_timeout(*args, **options):
        time.sleep(HOST_TIMEOUT + 0.5)
        return work(*args, **options)

    return after_the_timeout


def _run_with_a_slow_upload(argv):
    from flame.engine import saving

    saving.upload_export = slowly(saving.upload_export)
    log = capture_log("flame")
    return run_job(load_config(argv), lambda: False), log


@pytest.mark.slow
def test_an_upload_may_outlast_the_host_timeout(tmp_path):
    store = {"checkpoint__folder": f"file://{tmp_path}/store", "checkpoint__lease_seconds": 3}
    argv = tiny_job(tmp_path, training__steps=1, comm__host_timeout_seconds=HOST_TIMEOUT, **store)
    for status, log in on_ranks(2, _run_with_a_slow_upload, argv):
        assert status == 0 and "Still waiting for the work of rank 0." in log
    uploaded = exported_weights(tmp_path / "store/export/step-1")
    assert uploaded and uploaded.keys() == exported_weights(tmp_path / "run").keys()


def _work_slowly_in_turn():
    world = World(CommConfig(host_timeout_seconds=HOST_TIMEOUT))

    def on(rank, work):
        return slowly(work) if world.rank == rank else work

    def refuse():
        if world.rank == 2:
            raise UserError("The download is damaged.")

    with pytest.raises(UserError, match="damaged"):
        world.together(on(2, refuse))
    # As in a save: one rank's upload is slow, and then rank 0's pruning.
    tens, ranks = lambda: 10 * world.rank, Ranks(world.host)
    first = ranks.exchange("save", on(1, tens), slowly(lambda results: results[::-1]))
    return first, ranks.reduce("load", on(0, tens), sum), world.share(world.rank)


@pytest.mark.slow
def test_any_ranks_work_may_outlast_the_host_timeout():
    assert on_ranks(3, _work_slowly_in_turn) == [(first, 30, [0, 1, 2]) for first in (20, 10, 0)]


def _freeze_rank_0(wait):
    world = World(CommConfig(host_timeout_seconds=HOST_TIMEOUT))
    frozen = world.share(os.getpid())[0]
    with pytest.raises(RuntimeError, match="Timed out" if world.rank else None):
        wait(world, lambda: os.kill(frozen, signal.SIGSTOP))
        world.meet()
    os.kill(frozen, signal.SIGCONT)
    dist.barrier()


def _in_an_export(world, work):
    world.on_first(work)


def _in_a_save(world, work):
    Ranks(world.host).on_first("save", work)


@pytest.mark.slow
@pytest.mark.parametrize("wait", [_in_an_export, _in_a_save])
def test_the_host_timeout_ends_the_wait_for_a_frozen_rank(wait):
    on_ranks(2, _freeze_rank_0, wait)


def _run_with_rank_1s_clock_ahead(argv):
    from flame.checkpoint.checkpointer import Checkpointer

    Checkpointer.is_due = lambda _, step: dist.get_rank() == 1 and step in (2, 3)
    return run_job(load_config(argv), lambda: False)


def test_an_interval_in_seconds_saves_once_a_step_after_any_rank_finds_it_over(tmp_path):
    argv = tiny_job(tmp_path, training__steps=6, checkpoint__interval_type="seconds")
    assert on_ranks(2, _run_with_rank_1s_clock_ahead, argv) == [0, 0]
    assert complete_steps(tmp_path / "run/checkpoint") == [3, 6]
