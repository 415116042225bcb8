"""The outside reference: a stock transformers model, torch's AdamW and a plain loop."""

from contextlib import closing
from itertools import pairwise

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from flame.config.loading import load_config
from flame.data.tokenizers.tokenizer import load_tokenizer
from flame.models.libraries import registered_config_class, without_idle_fla
from tests.support.jobs import Trace
from tests.support.streams import open_stream


def stock_config(model_type, **fields):
    """As `AutoConfig.for_model`, even if this test or rank has imported fla's mamba2."""
    return (registered_config_class(model_type) or CONFIG_MAPPING[model_type])(**fields)


def stock_model(fields, weights):
    with without_idle_fla():
        model = AutoModelForCausalLM.from_config(stock_config(**fields))
    assert set(weights) >= {name for name, _ in model.named_parameters()}
    model.load_state_dict(weights, strict=False)
    model.get_input_embeddings().padding_idx = None  # Every token of the data is to be learnt.
    return model


def documents_of_steps(argv, steps):
    """Each step's token sequences, which the model must treat as separate."""
    config = load_config(argv)
    tokenizer, rows = load_tokenizer(config.model.tokenizer_path), config.training.global_batch_size
    with closing(open_stream(config.training, tokenizer, global_rows=rows)) as stream:
        batches = [next(stream).arrays for _ in range(steps)]
    for arrays in batches:
        ids = torch.from_numpy(arrays["input_ids"])
        if "position_ids" not in arrays:
            yield list(ids)
            continue
        starts = (arrays["position_ids"].flatten() == 0).nonzero()[0].tolist()
        yield [ids.flatten()[a:b] for a, b in pairwise([*starts, ids.numel()])]


def stock_loss(model, documents):
    """Right padding gives each document a row of its own, and a causal model never sees it."""
    pad = torch.nn.utils.rnn.pad_sequence
    ids, labels = (pad(documents, batch_first=True, padding_value=value) for value in (0, -100))
    return model(input_ids=ids, labels=labels, use_cache=False).loss


def stock_trace(model, argv):
    steps = documents_of_steps(argv, load_config(argv).training.steps)
    return stock_training(model, argv, (stock_loss(model, documents) for documents in steps))


def stock_training(model, argv, losses, lr_scales=None):
    """Training with the tiny job's settings: 2 steps of warm-up, then linear decay.

    `losses` computes each step's when asked. `lr_scales` goes by a part of a parameter's name.
    """
    config = load_config(argv)
    steps, lr = config.training.steps, config.optimizer.lr
    groups = [
        {
            "params": [p],
            "weight_decay": 0.1 * (p.ndim > 1 and "norm" not in name),
            "scale": next((s for part, s in (lr_scales or {}).items() if part in name), 1),
        }
        for name, p in model.named_parameters()
    ]
    optimizer, trace = torch.optim.AdamW(groups, betas=(0.9, 0.95)), Trace()
    for done, loss in enumerate(losses):
        optimizer.zero_grad()
        loss.backward()
        if not done:
            named = model.named_parameters()
            trace.gradients = {n: p.grad.clone() for n, p in named if p.grad is not None}
        trace.losses.append(loss.item())
        trace.norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        factor = (done + 1) / min(2, steps) if done < 2 else (steps - done) / (steps - 2)
        for group in optimizer.param_groups:
            group["lr"] = lr * factor * group["scale"]
        optimizer.step()
    return trace


def gradient_errors(found, expected):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    whole = torch.stack([gradient.norm() for gradient in expected.values()]).norm()
    return {
        name: float((found[name] - gradient).norm() / max(gradient.norm(), 1e-3 * whole))
        for name, gradient in expected.items()
    }


def assert_gradients_match(found, expected, tolerance=1e-5):
    errors = gradient_errors(found, expected)
    wrong = {name: error for name, error in errors.items() if not error <= tolerance}
    assert wrong == {}, wrong


def assert_same_training(found, expected):
    assert_gradients_match(found.gradients, expected.gradients)
    assert found.losses[0] == pytest.approx(expected.losses[0], abs=1e-5)
    assert found.losses == pytest.approx(expected.losses, abs=1e-4)
    assert found.norms == pytest.approx(expected.norms, rel=1e-4)
