"""What each kind of balancing does to the experts' load and to the held-out loss.

python benchmarks/balancing.py TRAINING_TEXT HELD_OUT_TEXT [--seeds N] [job flags]
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from flame.config.loading import load_config
from flame.engine.build import build_task, build_trainer
from flame.engine.validation import Validator
from flame.engine.world import World
from flame.log import run_command
from flame.metrics.report import Score

SIZES = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "vocab_size": 257,
}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "router_aux_loss_coef": 0.01},
    "deepseek_v3": {"n_routed_experts": 8, "first_k_dense_replace": 0, "n_group": 1}
    | {"topk_group": 1, "q_lora_rank": None, "kv_lora_rank": 32, "v_head_dim": 32}
    | {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "routed_scaling_factor": 1.0},
}
KINDS = {"qwen3_moe": ("none", "global", "microbatch"), "deepseek_v3": ("none", "bias")}
SETTINGS = {
    "model.tokenizer_path": "bytes",
    "optimizer.lr": 3e-3,
    "lr_scheduler.warmup_fraction": 0.1,
    "training.seq_len": 64,
    "training.batch_size": 16,
    "training.steps": 400,
    "validation.steps": 50,
}


def run(flags):
    """The mean expert_load of the last tenth of the steps, and the held-out loss."""
    config = load_config(flags)
    task = build_task(config)
    trainer = build_trainer(config, World(config.comm), task)
    with closing(trainer.dataloader):
        validator = Validator(trainer)
        loads = [
            step.scalars["expert_load"].item() for step in trainer.steps(config.training.steps)
        ]
        score = Score.pooled(validator.run().scores.values())
    return statistics.mean(loads[-len(loads) // 10 :]), score.loss_sum / score.weight


def with_error(values):
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values) / len(values) ** 0.5:.3f}"


def main(argv):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("training", help="a text file, or anything that training.dataset takes")
    parser.add_argument("held_out", help="likewise, and not part of the training text")
    parser.add_argument("--seeds", type=int, default=3, choices=range(2, 100), metavar="N")
    arguments, flags = parser.parse_known_args(argv)
    files = {"training.dataset": arguments.training, "validation.dataset": arguments.held_out}
    print("| Model | `moe.balance` | `expert_load` | Held-out loss |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, fields in MODELS.items():
            path = Path(folder, "config.json")
            path.write_text(json.dumps(SIZES | fields | {"model_type": name}))
            for kind in KINDS[name]:
                settings = SETTINGS | files | {"model.config": path, "moe.balance": kind}
                own = [*(f"--{key}={value}" for key, value in settings.items()), *flags]
                runs = [run([*own, f"--training.seed={seed}"]) for seed in range(arguments.seeds)]
                load, loss = map(with_error, zip(*runs, strict=True))
                print(f"| `{name}` | `{kind}` | {load} | {loss} |", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(run_command(main, sys.argv[1:]))
