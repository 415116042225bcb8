"""Tiny teachers, and plain distillation between two stock models."""

from contextlib import closing
from itertools import pairwise

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from flame.config.loading import load_config
from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.models.libraries import without_idle_fla
from tests.support.jobs import TINY
from tests.support.reference import stock_config
from tests.support.streams import open_stream

IDS = 257
SMALL = TINY | {"num_hidden_layers": 2}
TEACHER = SMALL | {"model_type": "qwen3", "hidden_size": 48, "initializer_range": 0.2}


def save_teacher(folder, fields=TEACHER, seed=1, tokenizer="bytes", special_tokens=()):
    """Save a random stock model with a tokenizer, and return the model."""
    with without_idle_fla(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(stock_config(**fields))
        if (bias := model.get_output_embeddings().bias) is not None:
            bias.data.normal_()
    model.save_pretrained(folder)
    if tokenizer:
        load_tokenizer(tokenizer, special_tokens=special_tokens).save(folder)
    return model.eval()


def plain_distillation(student, teacher, argv):
    """Step 1's cross-entropy, divergence and gradients, from each document on its own."""
    config = load_config(argv)
    rows, tokenizer = config.training.global_batch_size, load_tokenizer("bytes")
    with closing(open_stream(config.training, tokenizer, global_rows=rows)) as stream:
        arrays = {name: torch.from_numpy(each) for name, each in next(stream).arrays.items()}
    positions = arrays.get("position_ids", torch.arange(config.training.seq_len).repeat(rows))
    bounds = list(pairwise([*(positions.flatten() == 0).nonzero()[:, 0], positions.numel()]))
    # Right padding gives each document a row of its own, and a causal model never sees it.
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([arrays[name].flatten()[a:b] for a, b in bounds], True, pad)
        for name, pad in (("input_ids", 0), ("labels", -100))
    )
    counted, weight, temperature = labels >= 0, config.distill.weight, config.distill.temperature
    logits = student(input_ids=ids, use_cache=False).logits[counted]
    with torch.no_grad():
        taught = teacher(input_ids=ids, use_cache=False).logits[counted]
    log_q = (logits / temperature).log_softmax(1)[:, :IDS]
    divergence = F.kl_div(log_q, (taught[:, :IDS] / temperature).softmax(1), reduction="batchmean")
    loss = F.cross_entropy(logits, labels[counted])
    ((1 - weight) * loss + weight * temperature**2 * divergence).backward()
    gradients = {name: p.grad for name, p in student.named_parameters() if p.grad is not None}
    return loss.item(), divergence.item(), gradients
