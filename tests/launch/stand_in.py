"""The real launcher and rank set-up around an engine that imports no torch.

PLAYS holds a list of plays for each rank, one for each attempt. The last one repeats.
"""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from flame.config.loading import load_config
from flame.errors import EXIT_STOPPED, FlameError, Unreachable, UserError
from flame.files import write_text_atomically
from flame.log import run_command

MODULE = "tests.launch.stand_in"


def stuck_outside_any_collective():
    while True:
        time.sleep(60)


def train(run, stop):
    while not (run / "stopping").exists():
        if stop():
            (run / "stopping").touch()
        time.sleep(0.02)
    return EXIT_STOPPED


def engine(config, stop):
    rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    attempt = int(os.environ["FLAME_RESTART_COUNT"])
    plays = json.loads(os.environ["PLAYS"])[rank]
    play = plays[min(attempt, len(plays) - 1)]
    run = Path(config.job.dump_folder)
    worker = subprocess.Popen(["sleep", "600"])
    seen = {"pids": [os.getpid(), worker.pid], "environment": dict(os.environ)}
    write_text_atomically(run / f"began-{attempt}-{rank}", json.dumps(seen))
    while len(list(run.glob(f"began-{attempt}-*"))) < world:
        time.sleep(0.02)
    print(f"rank {rank} prints {os.environ.get('HF_TOKEN')}")
    match play:
        case "done":
            return 0
        case "train":
            return train(run, stop)
        case "stuck":
            stuck_outside_any_collective()
        case "mistake":
            raise UserError("line 7 is not JSON.")
        case "error":
            raise FlameError("The disk is full.")
        case "outage":
            raise Unreachable("The server is down.")
        case "consequence":
            raise RuntimeError("Connection closed by peer")
        case "crash":
            time.sleep(0.2)
            raise ZeroDivisionError("the true cause")
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "freeze":
            stop(), stop()
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGSTOP)
            stuck_outside_any_collective()


def main(argv):
    if "LOCAL_RANK" in os.environ:
        from flame.launch import rank, watchdog

        guard = watchdog.Watchdog(watchdog.StopFlag())
        # Snapshots have tests of their own, and would triple the time of these.
        rank.take_snapshot = lambda config, folder: folder.mkdir(parents=True)
        return rank.run_rank(load_config(argv), engine, guard)
    from flame.launch import attempt, launcher, warm

    # Ranks that end by themselves keep the real grace, which a busy disk may use up.
    if any(play in os.environ["PLAYS"] for play in ("stuck", "freeze", "train")):
        attempt.GRACE_SECONDS = 1.5
    with closing(warm.WarmProcess(["flame.launch.rank"])) as process:
        options = {"warm": process} if "WARM" in os.environ else {}
        training = "NOT_TRAINING" not in os.environ
        return launcher.launch(load_config(argv), MODULE, argv, training=training, **options)


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
