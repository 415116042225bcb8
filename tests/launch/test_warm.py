"""Ranks that are forked from a warm process behave as new ones do, and leave nothing behind."""

import gc
import os
import signal
import sys
from contextlib import closing, suppress

import psutil
import pytest

from flame.launch import warm
from tests.launch.support import assert_no_process_is_left, began, is_alive, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ranks are forked only on Linux.")


def running(launch, run, *plays, **options):
    """Return the command, and the ids of its warm process and all below that."""
    command = launch(*plays, WARM=1, **options)
    command.wait_until(lambda: len(began(run)) == len(plays))
    server = psutil.Process(began(run)[0]["pids"][0]).parent().parent()
    assert warm.__name__ in server.cmdline() and server.ppid() == command.process.pid
    return command, [each.pid for each in (server, *server.children(recursive=True))]


def test_a_killed_rank_is_reported_and_the_next_is_forked_afresh(launch, run):
    flags = ["--job.max_restarts", 1]
    output = launch("done done", "die done", flags=flags, WARM=1, HF_TOKEN="very-private").expect(0)
    assert "Rank 1 was killed by SIGKILL" in output and "rank 0 prints REDACTED" in output
    seen = [each["environment"] for each in began(run, attempt=1)]
    assert [(each["RANK"], each["FLAME_RESTART_COUNT"]) for each in seen] == [
        ("0", "1"),
        ("1", "1"),
    ]
    assert_no_process_is_left(run)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_ranks_and_leaves_no_process(launch, run, number):
    command, pids = running(launch, run, "train", "train")
    # A scheduler sends SIGTERM to every process of the job.
    for pid in (command.process.pid, *pids * (number == signal.SIGTERM)):
        with suppress(ProcessLookupError):
            os.kill(pid, number)
    command.expect(-number if number == signal.SIGKILL else 75)
    wait_until(lambda: not any(map(is_alive, pids)), seconds=30)


def test_a_run_outlives_its_warm_process_and_restarts_in_another(launch, run):
    command, pids = running(launch, run, "train done", flags=["--job.max_restarts", 1])
    os.kill(pids[0], signal.SIGKILL)
    os.kill(began(run)[0]["pids"][0], signal.SIGKILL)
    assert "Restart 1 of 1" in command.expect(0)


def test_it_starts_again_after_an_edit_of_the_code_or_with_other_variables(tmp_path, monkeypatch):
    monkeypatch.setattr(warm, "PACKAGE", tmp_path)
    (tmp_path / "code.py").touch()
    with closing(warm.WarmProcess([])) as process:

        def started(**variables):
            process.start(os.environ | variables)
            return process._process.pid

        pids = [started(), started()]
        os.utime(tmp_path / "code.py", (1, 1))
        pids += [started(), started(OMP_NUM_THREADS="7")]
    assert pids[0] == pids[1] and len(set(pids)) == 3 and not any(map(is_alive, pids))


def test_ranks_on_gpus_are_never_forked(monkeypatch):
    monkeypatch.setattr(warm, "visible_gpus", lambda: 1)
    with warm.warm_process() as process:
        assert process is None


PLUGIN = """
import logging, os
if "RANK" in os.environ:
    import torch
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    logging.disable()
    torch.nn.functional.silu = torch.tanh
    os._exit(3)
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize(("ranks", "threads"), [(1, 2), (2, 1)])
def test_a_run_of_a_sweep_is_the_run_alone_whatever_came_before(
    start, job, tmp_path, ranks, threads
):
    (tmp_path / "vandal.py").write_text(PLUGIN)
    flags = [*job, "--training.steps=5", "--validation.dataset=mock", "--validation.tokens=500"]
    flame, machine = [sys.executable, "-m", "flame"], {"NGPU": ranks, "OMP_NUM_THREADS": threads}
    start(*flame, "train", *flags, "--job.dump_folder=alone", **machine).expect(0)
    varied = ["--vary", "job.plugins=[],vandal.py", "--seeds=2", "--training.seed=41"]
    output = start(*flame, "sweep", *flags, "--job.dump_folder=all", *varied, **machine).expect(1)
    assert "Run 2 of 4 failed" in output and "Run 3 of 4 took" in output
    (third,) = (path.parent for path in tmp_path.glob("all/*seed=42/model.safetensors"))
    assert (
        len({(run / "model.safetensors").read_bytes() for run in (third, tmp_path / "alone")}) == 1
    )
    assert "step 5/5" in (third / "logs/rank-0.log").read_text()


def test_a_rank_with_a_plug_in_ends_with_nothing_frozen(monkeypatch):
    monkeypatch.setattr(warm, "imported_paths", ["plugin.py"])
    gc.freeze()
    warm._exit_at_once([0])
    assert gc.get_freeze_count() == 0
