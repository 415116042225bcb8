"""Packed rows on the general path, against the stock model on each document alone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.jobs import TINY, make_trainer, tiny_job, trace_job
from tests.support.ranks import run_ranks
from tests.support.reference import assert_same_training, stock_model, stock_trace

SMALL = TINY | {"num_hidden_layers": 2, "pad_token_id": None}
TWO_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
MODELS = {
    "granite": SMALL | {"model_type": "granite", "attention_multiplier": 0.7},
    "windows": SMALL | {"model_type": "gemma3_text"} | TWO_KINDS,
    "soft cap": SMALL | {"model_type": "gemma2", "attn_logit_softcapping": 1.0} | TWO_KINDS,
}


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen.add(tuple(result.shape[-2:]) if isinstance(result, torch.Tensor) else ())
        return result


def makes_a_square(argv):
    trainer = make_trainer(argv)
    with Shapes() as shapes:
        list(trainer.steps(1))
    return (48, 48) in shapes.seen


@pytest.mark.parametrize("name", MODELS)
def test_only_attention_that_the_kernels_lack_gets_a_dense_mask(tmp_path, name):
    argv = tiny_job(tmp_path, MODELS[name], training__varlen=True, training__steps=3)
    assert run_ranks(1, makes_a_square, argv, init_group=False) == [name == "soft cap"]
    found = trace_job(argv)
    assert_same_training(found, stock_trace(stock_model(MODELS[name], found.weights), argv))
