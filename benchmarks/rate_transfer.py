"""Whether the learning rate that is best for a narrow model stays best at 8 times the width.

    python benchmarks/rate_transfer.py TRAINING.jsonl HELD_OUT.jsonl

For each optimizer it prints the held-out loss at each rate that it tries: at the base, at 8 times
the width with [scaling], and there without it. Rates go by factors of 2, downhill from the base's
best, until both neighbours of one are worse.
"""

import json
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

from flame.config.loading import load_config
from flame.engine.run import run_job

BASE, HEAD = 32, 16


@cache
def held_out_loss(optimizer: str, width: int, is_scaled: bool, lr: float) -> float:
    model = {"model_type": "llama", "vocab_size": 257, "num_hidden_layers": 2}
    model |= {"hidden_size": width, "intermediate_size": 2 * width}
    model |= {"num_attention_heads": width // HEAD}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.json").write_text(json.dumps(model))
        settings = {
            "job.dump_folder": f"{folder}/run",
            "model.config": f"{folder}/model.json",
            "model.tokenizer_path": "bytes",
            "training.dataset": sys.argv[1],
            "training.seq_len": 64,
            "training.batch_size": 8,
            "training.steps": 120,
            "validation.dataset": sys.argv[2],
            "validation.tokens": 8192,
            "optimizer.name": optimizer,
            "optimizer.lr": lr,
            "lr_scheduler.warmup_steps": 12,
            "scaling.base_width": BASE if is_scaled else width,
            "checkpoint.enable_checkpoint": "false",
        }
        run_job(load_config([f"--{key}={value}" for key, value in settings.items()]), lambda: False)
        lines = Path(folder, "run/metrics.jsonl").read_text().splitlines()
    loss: float = [line for line in map(json.loads, lines) if "val_loss" in line][-1]["val_loss"]
    print(f"{optimizer}, width {width}, scaled {is_scaled}, lr {lr:g}: {loss:.4f}", flush=True)
    return loss


def best_rate(optimizer: str, width: int, is_scaled: bool, lr: float) -> float:
    loss = partial(held_out_loss, optimizer, width, is_scaled)
    for factor in (1 / 2, 2):
        while loss(lr * factor) < loss(lr):
            lr *= factor
    return lr


if __name__ == "__main__":
    for optimizer in ("AdamW", "Muon"):
        base = best_rate(optimizer, BASE, True, 0.016)
        scaled, plain = (best_rate(optimizer, 8 * BASE, each, base) for each in (True, False))
        print(f"{optimizer}: {base:g} at the base, {scaled:g} with [scaling], {plain:g} without")
