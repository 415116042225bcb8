"""Kill a 2-rank run with SIGKILL at random moments, and compare its end with an unbroken run's.

    python scripts/soak.py [--kills 30] [--seed 0] [--modes disabled async] [--launcher] [--s3]

Ranks are forked from a process that has imported torch, which saves seconds a start. With
--launcher each start is a whole `flame train`, and the launcher is among the victims.

With --s3 the checkpoints go to moto on loopback, and each kill also wipes the run folder. Some
requests fail with a 5xx, some uploads are cut short, and one stored shard is truncated.
"""

import argparse
import contextlib
import functools
import json
import logging
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from flame.checkpoint.folder import complete_steps, step_path
from flame.checkpoint.url import Url
from flame.launch.ports import reserved_port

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


class OnDisk:
    """A run whose checkpoints are in its folder. Its moments are measured in seconds."""

    def __init__(self, run: Path, spans: dict[str, float]) -> None:
        self.run, self.spans, self.flags = run, spans, []
        self.checkpoints, self.export = run / "checkpoint", run
        self.now = time.monotonic

    def latest_step(self) -> int:
        return max(complete_steps(self.checkpoints), default=0)

    def is_saving(self, since: float) -> bool:
        return any(path.stat().st_mtime > since for path in self.checkpoints.glob(".step-*"))

    def is_exporting(self, steps: int) -> bool:
        return self.latest_step() == steps

    def after_kill(self, is_last_of_training: bool) -> None:
        """The disk stays as it is."""

    def summary(self) -> str:
        return ""


class InBucket:
    """A run on S3, watched through the server's requests, which also measure its moments."""

    def __init__(self, run: Path, server, steps: int, seed: str) -> None:
        self.run, self.checkpoints = run, Url(f"s3://soak/{run.name}")
        self.export = self.checkpoints / "export" / f"step-{steps}"
        self.spans = {"starting": 150, "training": 80, "saving": 40, "exporting": 8}
        self.flags = [f"--checkpoint.folder={self.checkpoints}", "--checkpoint.lease_seconds=2"]
        self.flags.append("--checkpoint.keep_latest_k=2")  # for the truncated one
        self._chance, self._seen = random.Random(seed), Counter()
        self._latest, self._unfinished = 0, ""
        server.fault = self._answer

    def _answer(self, method: str, path: str) -> str | None:
        self._seen["requests"] += not path.endswith(".lease")
        if self._chance.random() < 0.01:
            self._seen["5xx"] += 1
            return self._chance.choice(["InternalError", "ServiceUnavailable"])
        if method == "PUT" and path.endswith(".distcp"):
            self._seen["shards"] += 1
            if self._seen["shards"] % 25 == 3:
                self._seen["cut"] += 1
                return "truncate"
        if path.endswith(".unfinished"):
            self._unfinished = path if method == "PUT" else ""
        if method == "PUT" and (step := re.fullmatch(r"/soak/\w+/step-(\d+)/manifest.json", path)):
            self._latest = int(step[1])
        return None

    def now(self) -> int:
        return self._seen["requests"]

    def latest_step(self) -> int:
        return self._latest

    def is_saving(self, since: float) -> bool:
        return bool(self._unfinished)

    def is_exporting(self, steps: int) -> bool:
        return "/export/" in self._unfinished

    def after_kill(self, is_last_of_training: bool) -> None:
        shutil.rmtree(self.run, ignore_errors=True)
        self._unfinished = ""
        if is_last_of_training:
            shard = step_path(self.checkpoints, self._latest) / "__0_0.distcp"
            content = shard.read_bytes()
            shard.write_bytes(content[: len(content) // 2])

    def summary(self) -> str:
        if not complete_steps(self.checkpoints / "damaged"):
            raise SoakFailure("The step with a truncated shard has not been set aside.")
        return "; {5xx} 5xx replies, {cut} cut uploads, 1 truncated object".format_map(self._seen)


Place = OnDisk | InBucket


class Start:
    """One start of the run."""

    def __init__(self, place: Place, flags: list[str], through_launcher: bool) -> None:
        self.place, self.output = place, place.run.with_suffix(".log")
        self.launcher: subprocess.Popen | None = None
        self.ranks = []
        self.began = time.time()  # Forking first waits for the imports, so it is set again.
        flags = [*flags, *place.flags, f"--job.dump_folder={place.run}"]
        if through_launcher:
            command = [sys.executable, "-m", "flame", "train", *flags]
            with self.output.open("a") as file:
                environment = os.environ | {"NGPU": str(RANKS)}
                self.launcher = subprocess.Popen(command, env=environment, stdout=file, stderr=file)
            return
        self._held = contextlib.ExitStack()
        port = self._held.enter_context(reserved_port())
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
        return self.place.is_saving(self.began)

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


def time_unbroken_run(start: Start, steps: int) -> dict[str, float]:
    """How many seconds each kind of moment may be put off by."""
    start.wait_for(lambda: start.place.latest_step() > 0, pause=0.02)
    first = time.time()
    start.wait_for(lambda: start.place.latest_step() == steps, pause=0.02)
    cycle = (time.time() - first) / (steps / INTERVAL - 1)
    start.finish()
    start_up = first - start.began
    return {"starting": start_up, "training": cycle, "saving": cycle / 4, "exporting": cycle / 4}


def await_moment(start: Start, moment: str, steps: int, delay: float) -> None:
    place = start.place
    saved = max(place.latest_step(), INTERVAL)
    if moment == "training":
        start.wait_for(lambda: place.latest_step() > saved)
    elif moment == "saving":
        start.wait_for(start.is_saving)
    elif moment == "exporting":
        start.wait_for(lambda: place.is_exporting(steps))
    until = place.now() + delay
    start.wait_for(lambda: place.now() > until)


def soak(place: Place, begin: Callable[[], Start], kills: int, steps: int, seed: str) -> Counter:
    chance = random.Random(seed)
    moments = (["saving", "starting", "saving", "training", "training"] * kills)[: kills - 2]
    chance.shuffle(moments)
    seen: Counter = Counter()
    best = 0
    for moment in [*moments, "training", "exporting"]:
        start = begin()
        try:
            await_moment(start, moment, steps, chance.uniform(0, place.spans[moment]))
            if None not in start.statuses():
                raise SoakFailure("The run ended before its last kill.")
        finally:
            start.kill(chance)
        seen["killed"] += 1
        seen["inside a save"] += start.is_saving()
        if (latest := max(complete_steps(place.checkpoints), default=0)) < best:
            raise SoakFailure(f"Step {best} had been saved, and is lost.")
        best = latest
        place.after_kill(is_last_of_training=seen["killed"] == kills - 1)
    begin().finish()
    return seen


def results(place: Place, steps: int) -> dict[str, object]:
    def contents(folder, suffix: str) -> list[bytes]:
        return [p.read_bytes() for p in sorted(folder.iterdir()) if p.name.endswith(suffix)]

    metrics = place.run / "metrics.jsonl"
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    if [line["step"] for line in lines] != list(range(1, steps + 1)):
        raise SoakFailure(f"{metrics} does not have each step once.")
    weights = contents(place.export, ".safetensors")
    shards = contents(step_path(place.checkpoints, steps), ".distcp")
    if not weights or not shards:
        raise SoakFailure(f"{place.run} lacks its export or its last checkpoint.")
    return {
        "metrics": [[line[name] for name in COMPARED_METRICS] for line in lines],
        "exported weights": weights,
        "last checkpoint": shards,
    }


def run_soak(folder: Path, arguments: argparse.Namespace, server) -> None:
    # A start rarely gets through more than one checkpoint before its kill. Timed kills vary more.
    steps = INTERVAL * (arguments.kills + 3) * (1 if server else 2)
    flags = job_flags(folder, steps)
    unbroken = OnDisk(folder / "unbroken", {})
    spans = time_unbroken_run(Start(unbroken, flags, arguments.launcher), steps)
    expected = results(unbroken, steps)
    for mode in arguments.modes:
        run, seed = folder / mode, f"{arguments.seed} {mode}"
        place = InBucket(run, server, steps, seed) if server else OnDisk(run, spans)
        own_flags = [*flags, f"--checkpoint.async_mode={mode}"]
        begin = functools.partial(Start, place, own_flags, arguments.launcher)
        seen = soak(place, begin, arguments.kills, steps, seed)
        found = results(place, steps)
        if differing := [name for name in expected if found[name] != expected[name]]:
            raise SoakFailure(f"async_mode {mode}: not equal to the unbroken run: {differing}")
        print(
            f"async_mode {mode}: {seen['killed']} kills, {seen['inside a save']} inside a save"
            f"{place.summary()}; {steps} steps, bitwise equal to the unbroken run",
            flush=True,
        )


def start_s3(servers: contextlib.ExitStack):
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.support.s3 import serve_s3

    server = servers.enter_context(serve_s3("soak"))
    os.environ.update(server.environment)
    logging.getLogger("flame").setLevel(logging.ERROR)  # This process's requests are retried too.
    return server


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=30, help="for each mode")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--modes", nargs="+", default=["disabled", "async"])
    parser.add_argument("--launcher", action="store_true")
    parser.add_argument("--s3", action="store_true")
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    FORKS.set_forkserver_preload(PRELOAD + ["s3fs"] * arguments.s3)
    folder = Path(tempfile.mkdtemp(prefix="flame-soak-"))
    try:
        with contextlib.ExitStack() as servers:
            run_soak(folder, arguments, start_s3(servers) if arguments.s3 else None)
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
