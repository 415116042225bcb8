"""Packed rows on the general path, against the stock model on each document alone."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from flame.models.general import call_model
from flame.models.probe import packs_alike, probe_packing
from flame.models.unmasked import attention_name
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


def test_the_model_still_generates_with_a_cache_and_padding():
    fields = MODELS["windows"]
    own, other = (
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), attn_implementation=name)
        for name in ("eager", attention_name("by-document"))
    )
    other.load_state_dict(own.state_dict())
    ids = torch.arange(24).view(2, 12)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected, found = (
        each.generate(ids, attention_mask=ids > 2, **options) for each in (own, other)
    )
    torch.testing.assert_close(found.logits, expected.logits)


SHRUNK = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 64),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_hidden_layers"], 4),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id", "n_group", "topk_group"], 1),
    **{"head_dim": 16, "vocab_size": 64, "num_experts_per_tok": 2, "is_decoder": True},
    # Looped blocks magnify rounding, for the stock sdpa as well.
    **{"H_cycles": 1, "L_cycles": 1},
    **{"sliding_window": 90, "attention_chunk_size": 100, "initializer_range": 0.2},
}


def gap_from_eager(model_type):
    """On rows and with weights that the start-up probe does not see. None if it is not accepted."""
    try:
        default = AutoConfig.for_model(model_type)
        fields = {n: v for n, v in SHRUNK.items() if getattr(default, n, None) is not None}
        configs = [AutoConfig.for_model(model_type, **fields) for _ in range(2)]
        with torch.device("meta"):
            assert AutoModelForCausalLM.from_config(configs[0]).num_parameters() < 2e7
        own, other = (
            AutoModelForCausalLM.from_config(config, attn_implementation=name, dtype=torch.float32)
            for config, name in zip(configs, ["eager", attention_name("by-document")], strict=True)
        )
        other.load_state_dict(own.state_dict())
        assert probe_packing(own, 72) and packs_alike(own, other, 72)
    except Exception:
        return None
    ids = torch.randint(64, (2, 250), generator=torch.Generator().manual_seed(0))
    places = torch.arange(250)
    positions = torch.stack([places % 190, places])
    exact, found = (
        call_model(each, "position_ids", ids, positions).logits for each in (own, other)
    )
    return ((found - exact).norm() / exact.norm()).item()


def all_gaps():
    return {name: gap_from_eager(name) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}


@pytest.mark.exhaustive
def test_every_architecture_that_the_probe_accepts_is_right_on_longer_rows():
    (gaps,) = run_ranks(1, all_gaps, init_group=False)  # Some models import fla, for good.
    accepted = {name: gap for name, gap in gaps.items() if gap is not None}
    assert len(accepted) > 50
    assert {name: gap for name, gap in accepted.items() if not gap < 1e-4} == {}
