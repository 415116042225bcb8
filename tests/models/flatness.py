"""The coordinate check: the sizes of activations, and of their changes, over ten steps of training.

`python -m tests.models.flatness` prints the table of docs/scaling.md.
"""

import tempfile
from contextlib import closing
from pathlib import Path

import torch

from flame.dtensors import gather
from tests.support.jobs import flags, make_trainer, tiny_job
from tests.support.reference import documents_of_steps, stock_model

WIDTH, DEPTH, HEAD, STEPS = 32, 2, 16, 10
BASE = flags(scaling__base_width=WIDTH, scaling__base_depth=DEPTH)
TYPES, OPTIMIZERS = ("llama", "qwen3", "qwen3_moe"), ("AdamW", "Muon")
# Multiples of the base's width and depth.
WIDER, DEEPER = [(2, 1), (4, 1), (8, 1)], [(1, 2), (1, 4)]
SIZES = [*WIDER, *DEEPER, (8, 4)]


def sized(model_type, w, d=1):
    width = WIDTH * w
    fields = {"model_type": model_type, "vocab_size": 257, "eos_token_id": 256, "head_dim": HEAD}
    fields |= {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": DEPTH * d}
    fields |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // HEAD)
    if model_type == "qwen3_moe":
        fields |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": width // 2}
    return fields | {"tie_word_embeddings": model_type == "qwen3"}


def measure(folder, model_type, optimizer, size, more=()):
    """For each step, the RMS of the last block's output and of the changes since step 0."""
    fields = sized(model_type, *size)
    settings = {"training__seq_len": 32, "training__global_batch_size": 4, "optimizer__lr": 3e-3}
    settings |= {"lr_scheduler__warmup_steps": 0, "lr_scheduler__decay_type": "constant"}
    argv = [*tiny_job(folder, fields, optimizer__name=optimizer, **settings), *more]
    trainer, ids = make_trainer(argv), torch.stack(next(documents_of_steps(argv, 1)))

    def weights():
        return {name: gather(tensor) for name, tensor in trainer.model.tensors().items()}

    model, seen = stock_model(fields, weights()), {}
    last = model.model.layers[-1]
    parts = {"output": last, "values": last.self_attn.v_proj, "logits": model.lm_head}
    for name, part in parts.items():
        part.register_forward_hook(lambda _, args, result, name=name: seen.update({name: result}))

    @torch.no_grad()
    def activations():
        model.load_state_dict(weights(), strict=False)
        model(ids)
        return dict(seen)

    first, rows = activations(), []
    with closing(trainer.dataloader):
        for _ in trainer.steps(STEPS):
            now = activations()
            tensors = [now["output"], now["values"], *(now[name] - first[name] for name in parts)]
            rows.append([tensor.square().mean().sqrt().item() for tensor in tensors])
    return torch.tensor(rows)


def departures(folder, model_type, optimizer, sizes, more=()):
    """For each size, the largest factor between one of its measures and the base's, at any step."""
    base = measure(folder, model_type, optimizer, (1, 1), more)
    ratios = {size: measure(folder, model_type, optimizer, size, more) / base for size in sizes}
    return {size: ratio.log().abs().max().exp().item() for size, ratio in ratios.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for model_type in TYPES:
            for optimizer in OPTIMIZERS:
                job = Path(folder), model_type, optimizer
                found = departures(*job, SIZES, BASE), departures(*job, [WIDER[-1], DEEPER[-1]])
                cells = (f"{factor:.2f}" for each in found for factor in each.values())
                print(f"| `{model_type}` | {optimizer} | {' | '.join(cells)} |", flush=True)
