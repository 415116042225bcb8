"""What a teacher does for a small student's held-out loss, and what it adds to a step's cost.

python benchmarks/distillation.py TRAINING_TEXT HELD_OUT_TEXT [--cost] [--seeds N] [job flags]

Both students take the learning rate that is the best of a few for the student alone.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from flame.config.loading import load_config
from flame.engine.build import build_task, build_trainer
from flame.engine.validation import Validator
from flame.engine.world import World
from flame.log import run_command
from flame.parallel.precision import Precision

TEACHER = "HuggingFaceTB/SmolLM2-135M"
STUDENT = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
SETTINGS = {
    "model.tokenizer_path": TEACHER,
    "distill.teacher": TEACHER,
    "lr_scheduler.warmup_fraction": 0.1,
    "training.seq_len": 64,
    "training.batch_size": 4,
    "training.steps": 200,
    "validation.tokens": 8192,
}
ALONE = "--distill.teacher="
RATES = (2.5e-3, 5e-3, 1e-2)
TIMED_STEPS = 9


def trainer_of(flags):
    config = load_config(flags)
    return build_trainer(config, World(config.comm), build_task(config))


def held_out_loss(flags):
    trainer = trainer_of(flags)
    with closing(trainer.dataloader):
        validator = Validator(trainer)
        for _ in trainer.steps(trainer.config.training.steps):
            pass
        values = validator.run().values()
    print(*flags[-3:], {key: values[key] for key in ("val_loss", "val_data_hash")}, flush=True)
    return values["val_loss"]


def with_error(values):
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f}"


def compare(flags, seeds):
    by_rate = {rate: held_out_loss([*flags, ALONE, f"--optimizer.lr={rate}"]) for rate in RATES}
    flags = [*flags, f"--optimizer.lr={min(by_rate, key=by_rate.get)}"]
    pairs = [
        [held_out_loss([*flags, f"--training.seed={seed}", *more]) for more in ([ALONE], [])]
        for seed in range(seeds)
    ]
    columns = (*zip(*pairs, strict=True), [taught - alone for alone, taught in pairs])
    print("| Alone | Distilled | Difference |\n|---|---|---|")
    print(f"| {' | '.join(map(with_error, columns))} |")


def seconds(work, device):
    """A GPU's wall time, or the CPU time, which other processes disturb less."""
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    began = clock()
    work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return clock() - began


def cost(flags):
    """Time a step alone, the stock teacher's forward pass and a distilled step, in turns."""
    alone, taught = trainer_of([*flags, ALONE]), trainer_of(flags)
    training, device = taught.config.training, taught.world.device
    dtype = Precision.of(training, device).compute
    teacher = AutoModelForCausalLM.from_pretrained(taught.config.distill.teacher, dtype=dtype)
    ids = torch.randint(1000, (taught.global_rows, training.seq_len), device=device)
    forward = torch.no_grad(teacher.to(device).forward)
    with closing(alone.dataloader), closing(taught.dataloader):
        own, both = (each.steps(training.steps).__next__ for each in (alone, taught))
        works = (own, lambda: forward(ids, use_cache=False), both)
        rounds = [[seconds(work, device) for work in works] for _ in range(2 + TIMED_STEPS)][2:]
    ratios = sorted(step / (student + taught) for student, taught, step in rounds)
    medians = (statistics.median(each) for each in zip(*rounds, strict=True))
    print("Student {:.3f} s, teacher {:.3f} s, distilled step {:.3f} s.".format(*medians))
    print(f"Ratio {statistics.median(ratios):.2f}, from {ratios[0]:.2f} to {ratios[-1]:.2f}.")


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("training", help="a text file, or anything that training.dataset takes")
    parser.add_argument("held_out", help="likewise, and not part of the training text")
    parser.add_argument("--cost", action="store_true", help="time a step, and compare no losses")
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N")
    arguments, flags = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(STUDENT))
        files = {"training.dataset": arguments.training, "validation.dataset": arguments.held_out}
        settings = SETTINGS | files | {"model.config": path}
        flags = [*(f"--{key}={value}" for key, value in settings.items()), *flags]
        if arguments.cost:
            cost(flags)
        else:
            compare(flags, arguments.seeds)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
