"""The real engine under each launcher."""

import json
import pickle
import re
import signal
import socket
import sys

import psutil
import pytest

from flame.checkpoint.folder import complete_steps
from tests.launch.support import ROOT, STEPS, is_alive, logged_steps, results, wait_until
from tests.support.ranks import free_port

ENDLESS = ["--training.steps", 10**6]


def saved_steps(run):
    return complete_steps(run / "checkpoint")


@pytest.mark.slow
def test_a_signal_to_one_rank_and_then_a_dead_rank_change_nothing(train, run, unbroken):
    idle = ["--optimizer.momentum", 0.5]
    first = train(*idle)
    first.wait_until(lambda: logged_steps(run) >= 2)
    first.rank(1).send_signal(signal.SIGUSR1)
    assert "No effect while optimizer.name is not Muon" in first.expect(75)
    stopped_at = saved_steps(run)[-1]
    assert stopped_at == logged_steps(run) < STEPS
    assert not list(run.glob("*.safetensors"))

    flags = ["--checkpoint.load_step", stopped_at, "--checkpoint.keep_latest_k", 1]
    second = train(*idle, *flags, "--checkpoint.interval", 20, "--job.max_restarts", 1)
    # Once that step is pruned, the restart fails if it applies load_step again.
    second.wait_until(lambda: stopped_at not in saved_steps(run))
    second.rank(1).kill()
    assert "Rank 1 was killed by SIGKILL" in second.expect(0)
    assert "No effect" not in second.output
    assert results(run) == unbroken
    assert len(list((run / "snapshot").iterdir())) == 3


def test_a_config_fault_is_found_without_torch_and_before_any_rank(train, run):
    output = train("--training.tensor_parallel_degree", 3, PYTHONPROFILEIMPORTTIME=1).expect(2)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "flame.launch.launcher" in imported
    assert not imported & {"torch", "transformers", "datasets", "pyarrow"}
    assert output.count("error: ") == 1 and "Traceback" not in output
    assert not run.exists()


def test_a_dry_run_prints_the_config_and_the_command_and_writes_nothing(train, run, tmp_path):
    (tmp_path / "flame").mkdir()
    (tmp_path / "flame/__init__.py").write_text("raise SystemExit('the wrong flame')")
    output = train("--job.dry_run", "--job.description", "at http://me:pw@host/").expect(0)
    assert 'dump_folder = "my run"' in output
    assert "-m flame.train --job.config_file 'my job.toml'" in output
    assert "pw@" not in output and not run.exists()


@pytest.mark.slow
def test_a_bad_record_is_one_message_whichever_rank_is_shown(train, run, tmp_path):
    with (tmp_path / "my text.jsonl").open("a") as file:
        file.write("{not json\n")
    output = train("--training.steps", 2000, "--job.max_restarts", 3, LOG_RANK=1).expect(2)
    assert output.count("error: ") == 1 and "my text.jsonl" in output.splitlines()[-1]
    assert "Traceback" not in output and "Restart" not in output


@pytest.mark.slow
def test_a_hang_ends_at_the_timeout_with_every_ranks_stack_and_trace(train, run, tmp_path):
    # Rank 1 stops for good outside any collective, as it would in a deadlocked library.
    (tmp_path / "sitecustomize.py").write_text(
        "import signal, time\n"
        "def stuck_for_good(*_):\n"
        "    time.sleep(10**6)\n"
        "signal.signal(signal.SIGUSR2, stuck_for_good)\n"
    )
    flags = [*ENDLESS, "--checkpoint.interval", 10**6, "--comm.train_timeout_seconds", 5]
    command = train(*flags, PYTHONPATH=tmp_path)
    command.wait_until(lambda: logged_steps(run) >= 5)
    ranks = [command.rank(0), command.rank(1)]
    ranks[1].send_signal(signal.SIGUSR2)
    assert "comm.train_timeout_seconds" in command.expect(1)

    assert not any(is_alive(rank.pid) for rank in ranks)
    assert "in stuck_for_good" in (run / "logs/rank-1.log").read_text()
    # Rank 0 waits in the loop's next collective, which may be the step's or the metrics'.
    assert " in _train\n" in (run / "logs/rank-0.log").read_text()
    for rank in range(2):
        trace = pickle.loads((run / f"logs/flight-recorder-rank_{rank}").read_bytes())
        assert any("all_reduce" in entry["profiling_name"] for entry in trace["entries"])


@pytest.mark.slow
def test_one_process_alone_locks_snapshots_and_saves_on_a_signal(start, job, run):
    words = [sys.executable, "-m", "flame.train", *job, "--job.dump_folder", run, *ENDLESS]
    alone = start(*words)
    alone.wait_until(lambda: logged_steps(run) >= 2)
    assert "in use by a live run" in start(*words).expect(2)
    alone.process.terminate()
    alone.expect(75)
    assert saved_steps(run)[-1] == logged_steps(run)
    assert (run / "snapshot/start-001/code/flame/train.py").exists()


@pytest.mark.slow
def test_torchrun_saves_on_a_signal_and_leaves_no_rank_when_killed(start, job, run, unbroken):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", free_port(), "-m", "flame.train"]
    torchrun += [*job, "--job.dump_folder", run]
    first = start(*torchrun)
    first.wait_until(lambda: logged_steps(run) >= 2)
    first.process.terminate()
    first.process.wait()
    stopped_at = logged_steps(run)
    assert saved_steps(run)[-1] == stopped_at < STEPS

    second = start(*torchrun, "--training.steps", 10**6, "--lr_scheduler.decay_type", "constant")
    second.wait_until(lambda: logged_steps(run) > stopped_at)
    ranks = [second.rank(0).pid, second.rank(1).pid]
    second.process.kill()
    wait_until(lambda: not any(map(is_alive, ranks)), seconds=30)
    lines = (run / "metrics.jsonl").read_text().splitlines()[: stopped_at + 1]
    assert [json.loads(line)["loss"] for line in lines] == [
        line[1] for line in unbroken[0][: stopped_at + 1]
    ]


def test_the_chosen_rank_waits_for_a_debugger_on_loopback(launch, run):
    port = free_port()
    command = launch("done", "done", flags=["--job.debug_rank", 1, "--job.debug_port", port])

    def listeners():
        # A socket that opens while psutil is looking comes with no pid.
        sockets = [s for s in psutil.net_connections("tcp") if s.pid]
        return [s for s in sockets if s.status == psutil.CONN_LISTEN and s.laddr.port == port]

    (listener,) = command.wait_until(listeners)
    assert listener.laddr.ip == "127.0.0.1"
    command.wait_until((run / "began-0-0").exists)
    assert not (run / "began-0-1").exists()

    client = socket.create_connection(("127.0.0.1", port), timeout=120)
    with client, client.makefile("rb") as replies:

        def ask(number, name, until, **arguments):
            request = {"seq": number, "type": "request", "command": name, "arguments": arguments}
            body = json.dumps(request).encode()
            client.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
            while True:
                length = int(replies.readline().partition(b":")[2])
                message = json.loads(replies.read(length + 2))
                if until in (message.get("event"), message.get("command")):
                    return

        ask(1, "initialize", until="initialize", adapterID="test")
        ask(2, "attach", until="initialized", justMyCode=True)
        ask(3, "configurationDone", until="configurationDone")
        command.expect(0)
    wait_until(lambda: not is_alive(listener.pid), seconds=30)


@pytest.mark.slow
def test_a_short_soak(start):
    output = start(sys.executable, ROOT / "scripts/soak.py", "--kills", 5, "--seed", 1).expect(0)
    assert output.count(": 5 kills") == output.count("bitwise equal") == 2


@pytest.mark.exhaustive
def test_a_short_soak_on_s3(start):
    flags = ["--s3", "--kills", 3, "--seed", 1, "--modes", "async"]
    output = start(sys.executable, ROOT / "scripts/soak.py", *flags).expect(0)
    assert re.search(r"3 kills.* [1-9]\d* 5xx replies.*1 truncated object.*bitwise equal", output)
