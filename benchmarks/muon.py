"""The wall time that Muon needs to reach AdamW's final held-out loss, with both rates swept.

    python benchmarks/muon.py TRAINING_TEXT HELD_OUT_TEXT [--steps N] [job flags]

Every run is a whole schedule, from the same weights and on the same rows. The result is the time
of a run that was made and reached the loss: nothing is interpolated.
"""

import argparse
import math
import sys
import time
from contextlib import closing
from dataclasses import dataclass

import torch

from flame.config.loading import load_config
from flame.engine.build import build_task, build_trainer
from flame.engine.preflight import preflight
from flame.engine.validation import Validator
from flame.engine.world import World
from flame.log import run_command
from flame.metrics.report import Score

SETTINGS = {
    "model.config": "builtin",
    "model.tokenizer_path": "bytes",
    "model.overrides.hidden_size": 96,
    "model.overrides.intermediate_size": 256,
    "model.overrides.num_hidden_layers": 3,
    "model.overrides.num_attention_heads": 3,
    "model.overrides.num_key_value_heads": 3,
    "training.seq_len": 128,
    "training.batch_size": 32,
    "lr_scheduler.warmup_fraction": 0.1,
    "lr_scheduler.decay_ratio": 0.5,
    "validation.steps": 12,
}
MOST_RATES = 7
# Muon's rate is swept at this share of AdamW's steps.
FIRST_SHARE = 0.6


@dataclass(frozen=True)
class Run:
    lr: float
    steps: int
    seconds: float
    loss: float


class Runner:
    def __init__(self, flags):
        self.flags = flags
        config = load_config(flags)
        preflight(config, 1)
        self.world = World(config.comm)

    def run(self, optimizer, lr, steps, is_shown=True):
        own = [f"--optimizer.name={optimizer}", f"--optimizer.lr={lr}", f"--training.steps={steps}"]
        # A rate that is too high is a result, not an error.
        lenient = ["--training.skip_nan_inf", f"--training.max_consecutive_skips={steps + 1}"]
        config = load_config([*self.flags, *own, *lenient])
        task = build_task(config)
        trainer = build_trainer(config, self.world, task)
        with closing(trainer.dataloader):
            validator = Validator(trainer, task)
            began = time.perf_counter()
            for _ in trainer.steps(steps):
                pass
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds = time.perf_counter() - began
            score = Score.pooled(validator.run().scores.values())
        loss = score.loss_sum / score.weight
        if is_shown:
            print(f"{optimizer:9} {lr:9.2e} {steps:6} {seconds:8.1f} {loss:9.4f}", flush=True)
        return Run(lr, steps, seconds, loss if math.isfinite(loss) else math.inf)


def best(runs):
    return min(runs, key=lambda run: run.loss)


def sweep_rate(runner, optimizer, middle, steps):
    """Rates a factor of 2 apart, until the best has a worse one on either side."""
    runs = [runner.run(optimizer, middle * factor, steps) for factor in (0.5, 1, 2)]
    while best(runs) in (runs[0], runs[-1]):
        if len(runs) == MOST_RATES:
            print(f"{optimizer}'s best rate is at the edge of the sweep. Give another --lr.")
            break
        if best(runs) == runs[0]:
            runs.insert(0, runner.run(optimizer, runs[0].lr / 2, steps))
        else:
            runs.append(runner.run(optimizer, runs[-1].lr * 2, steps))
    return runs


def shortest_reaching(runner, first, target, tries):
    """Bisect the length of Muon's schedule. None if no run reaches the target's loss."""
    too_few, enough, run, reached = 0, target.steps, first, None
    for left in reversed(range(tries + 1)):
        if run.loss <= target.loss:
            enough, reached = run.steps, run
        else:
            too_few = run.steps
        if not left or enough - too_few < 2:
            break
        # Below half of a length that is enough, a try would most likely be wasted.
        run = runner.run("Muon", first.lr, (max(too_few, enough // 2) + enough) // 2)
    return reached


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("training", help="a text file, or anything that training.dataset takes")
    parser.add_argument("held_out", help="likewise, and not part of the training text")
    parser.add_argument("--steps", type=int, default=200, help="of each AdamW run")
    parser.add_argument("--lr", type=float, default=6e-3, help="where AdamW's sweep begins")
    parser.add_argument("--tries", type=int, default=3, help="further lengths to try for Muon")
    arguments, flags = parser.parse_known_args(argv)
    files = {"training.dataset": arguments.training, "validation.dataset": arguments.held_out}
    runner = Runner([*(f"--{key}={value}" for key, value in (SETTINGS | files).items()), *flags])

    for optimizer in ("AdamW", "Muon"):
        runner.run(optimizer, arguments.lr, 3, is_shown=False)  # First calls are slow.
    print(f"{'optimizer':9} {'lr':>9} {'steps':>6} {'seconds':>8} {'held-out':>9}")
    adamw = sweep_rate(runner, "AdamW", arguments.lr, arguments.steps)
    target = best(adamw)
    # AdamW's runs all do the same work, so the fastest is the one least disturbed.
    seconds = min(run.seconds for run in adamw)
    first_steps = max(1, round(FIRST_SHARE * target.steps))
    first = best(sweep_rate(runner, "Muon", 2 * target.lr, first_steps))
    muon = shortest_reaching(runner, first, target, arguments.tries)

    print(f"\nAdamW: {target.loss:.4f} at lr {target.lr:g}, {target.steps} steps, {seconds:.1f} s.")
    if muon is None:
        print("Muon did not reach that loss in any of its runs.")
        return 1
    print(f"Muon: {muon.loss:.4f} at lr {muon.lr:g}, {muon.steps} steps, {muon.seconds:.1f} s.")
    print(f"Muon needs {muon.seconds / seconds:.2f}x AdamW's wall time.")
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
