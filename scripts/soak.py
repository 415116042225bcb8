"""Kill a 2-rank run with SIGKILL at random moments, and compare its end with an unbroken run's.

    python scripts/soak.py [--kills 30] [--seed 0] [--modes disabled async] [--launcher]

Ranks are forked from a process that has imported torch, which saves seconds a start. With
--launcher each start is a whole `flame train`, and the launcher is among the victims.
"""

import argparse
import contextlib
import functools
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from flame.checkpoint.folder import complete_steps, step_path

RANKS = 2
INTERVAL = 3
# The rest of a metrics line measures the machine.
COMPARED_METRICS = ("step", "loss", "grad_norm", "lr", "tokens", "data_hash")
LONGEST_WAIT_SECONDS = 600
FORKS = multiprocessing.get_context("forkserver")
PRELOAD = [
    "torch._dynamo",
    "flame.engine.run",
    "flame.train",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]


class SoakFailure(Exception):
    pass


def job_flags(folder: Path, steps: int) -> list[str]:
    words = random.Random(0)
    with (folder / "text.jsonl").open("w") as file:
        for _ in range(300):
            text = " ".join(str(words.randrange(999)) for _ in range(words.randrange(3, 40)))
            file.write(json.dumps({"text": text}) + "\n")
    model = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "vocab_size": 257}
    model |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    (folder / "model.json").write_text(json.dumps(model))
    settings = {
        "model.config": folder / "model.json",
        "model.tokenizer_path": "bytes",
        "training.dataset": folder / "text.jsonl",
        "training.seq_len": 64,
        "training.batch_size": 4,
        "training.steps": steps,
        "lr_scheduler.warmup_steps": 2,
        "checkpoint.interval": INTERVAL,
        "checkpoint.keep_latest_k": 1,
        "metrics.log_freq": 1,
    }
    return [f"--{key}={value}" for key, value in settings.items()]


def forked_rank(environment: dict[str, str], flags: list[str], output: Path) -> None:
    from flame.log import run_command
    from flame.train import main

    os.environ.update(environment)
    with output.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(run_command(main, flags))


class Start:
    """One start of the run."""

    def __init__(self, run: Path, flags: list[str], through_launcher: bool) -> None:
        self.run, self.output = run, run.with_suffix(".log")
        self.launcher: subprocess.Popen | None = None
        self.ranks = []
        self.began = time.time()  # Forking first waits for the imports, so it is set again.
        flags = [*flags, f"--job.dump_folder={run}"]
        if through_launcher:
            command = [sys.executable, "-m", "flame", "train", *flags]
            with self.output.open("a") as file:
                environment = os.environ | {"NGPU": str(RANKS)}
                self.launcher = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
            return
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        for rank in range(RANKS):
            environment = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS)}
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
            process = FORKS.Process(target=forked_rank, args=(environment, flags, self.output))
            process.start()
            self.ranks.append(process)
        self.began = time.time()

    def statuses(self) -> list[int | None]:
        return [self.launcher.poll()] if self.launcher else [rank.exitcode for rank in self.ranks]

    def wait_for(self, condition: Callable[[], bool], pause: float = 0.002) -> None:
        deadline = time.monotonic() + LONGEST_WAIT_SECONDS
        while None in (statuses := self.statuses()) and not any(statuses):
            with contextlib.suppress(FileNotFoundError):  # The run renames as we look.
                if condition():
                    return
            if time.monotonic() > deadline:
                raise SoakFailure(f"The run stands still:\n{self.output.read_text()[-3000:]}")
            time.sleep(pause)
        if any(statuses):
            raise SoakFailure(f"A start exited with {statuses}:\n{self.output.read_text()[-3000:]}")

    def finish(self) -> None:
        self.wait_for(lambda: False, pause=0.05)

    def is_saving(self) -> bool:
        unfinished = (self.run / "checkpoint").glob(".step-*")
        return any(path.stat().st_mtime > self.began for path in unfinished)

    def kill(self, chance: random.Random) -> None:
        """Kill one process. The others get a moment to do damage, and are then killed too."""
        alive = [rank.pid for rank in self.ranks if rank.pid and rank.is_alive()]
        if self.launcher and self.launcher.poll() is None:
            children = psutil.Process(self.launcher.pid).children()
            alive = [self.launcher.pid, *(child.pid for child in children)]
        chance.shuffle(alive)
        for pid in alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            time.sleep(chance.choice([0, 0, 0.02]))
        if self.launcher:
            self.launcher.wait()
        for rank in self.ranks:
            rank.join()


def latest_step(run: Path) -> int:
    return max(complete_steps(run / "checkpoint"), default=0)


def time_unbroken_run(start: Start, steps: int) -> tuple[float, float]:
    """Seconds until the first checkpoint, and between two."""
    start.wait_for(lambda: latest_step(start.run) > 0, pause=0.02)
    first = time.time()
    start.wait_for(lambda: latest_step(start.run) == steps, pause=0.02)
    cycle = (time.time() - first) / (steps / INTERVAL - 1)
    start.finish()
    return first - start.began, cycle


def await_moment(start: Start, moment: str, steps: int, delay: float) -> None:
    saved = latest_step(start.run)
    if moment == "training":
        start.wait_for(lambda: latest_step(start.run) > saved)
    elif moment == "saving":
        start.wait_for(start.is_saving)
    elif moment == "exporting":
        start.wait_for(lambda: latest_step(start.run) == steps)
    until = time.monotonic() + delay
    start.wait_for(lambda: time.monotonic() > until)


def soak(
    begin: Callable[[], Start], kills: int, steps: int, timing: tuple[float, float], seed: str
) -> Counter:
    chance = random.Random(seed)
    start_up, cycle = timing
    spans = {"starting": start_up, "training": cycle, "saving": cycle / 4, "exporting": cycle / 4}
    moments = (["saving", "training", "saving", "starting", "training"] * kills)[: kills - 1]
    chance.shuffle(moments)
    seen: Counter = Counter()
    best = 0
    for moment in [*moments, "exporting"]:
        start = begin()
        try:
            await_moment(start, moment, steps, chance.uniform(0, spans[moment]))
            if None not in start.statuses():
                raise SoakFailure("The run ended before its last kill.")
        finally:
            start.kill(chance)
        seen["killed"] += 1
        seen["inside a save"] += start.is_saving()
        if latest_step(start.run) < best:
            raise SoakFailure(f"Step {best} had been saved, and is lost.")
        best = latest_step(start.run)
    begin().finish()
    return seen


def results(run: Path, steps: int) -> dict[str, object]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    if [line["step"] for line in lines] != list(range(1, steps + 1)):
        raise SoakFailure(f"{run}/metrics.jsonl does not have each step once.")
    weights = sorted(run.glob("*.safetensors"))
    shards = sorted(step_path(run / "checkpoint", steps).rglob("*.distcp"))
    if not weights or not shards:
        raise SoakFailure(f"{run} lacks its export or its last checkpoint.")
    return {
        "metrics": [[line[name] for name in COMPARED_METRICS] for line in lines],
        "exported weights": [path.read_bytes() for path in weights],
        "last checkpoint": [path.read_bytes() for path in shards],
    }


def run_soak(folder: Path, arguments: argparse.Namespace) -> None:
    # A start rarely gets through more than one checkpoint before its kill.
    steps = INTERVAL * (2 * arguments.kills + 6)
    flags = job_flags(folder, steps)
    timing = time_unbroken_run(Start(folder / "unbroken", flags, arguments.launcher), steps)
    expected = results(folder / "unbroken", steps)
    for mode in arguments.modes:
        run = folder / mode
        own_flags = [*flags, f"--checkpoint.async_mode={mode}"]
        begin = functools.partial(Start, run, own_flags, arguments.launcher)
        seen = soak(begin, arguments.kills, steps, timing, f"{arguments.seed} {mode}")
        found = results(run, steps)
        if differing := [name for name in expected if found[name] != expected[name]]:
            raise SoakFailure(f"async_mode {mode}: not equal to the unbroken run: {differing}")
        print(
            f"async_mode {mode}: {seen['killed']} kills, {seen['inside a save']} inside a save; "
            f"{steps} steps, bitwise equal to the unbroken run",
            flush=True,
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=30, help="for each mode")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modes", nargs="+", default=["disabled", "async"])
    parser.add_argument("--launcher", action="store_true")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    FORKS.set_forkserver_preload(PRELOAD)
    folder = Path(tempfile.mkdtemp(prefix="flame-soak-"))
    try:
        run_soak(folder, arguments)
    except SoakFailure as failure:
        print(f"FAILED: {failure}\nThe runs are kept in {folder}", file=sys.stderr)
        return 1
    finally:
        for process in multiprocessing.active_children():
            process.kill()
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
