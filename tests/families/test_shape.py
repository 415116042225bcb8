import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from flame.errors import UserError
from flame.families.family import FAMILIES
from flame.families.shape import Shape, defaults_of

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 51,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
MODELS = [
    *({"model_type": name} for name in FAMILIES),
    *({"model_type": name, **SMALL} for name in FAMILIES),
    {"model_type": "llama", **SMALL, "attention_bias": True, "mlp_bias": True, "head_dim": 8},
    {"model_type": "llama", **SMALL, "tie_word_embeddings": True, "sliding_window": 5},
    {"model_type": "mistral", **SMALL, "sliding_window": None, "attention_bias": True},
    {"model_type": "qwen2", **SMALL, **WINDOW, "max_window_layers": 1, "head_dim": 8},
    {"model_type": "qwen2", **SMALL, "sliding_window": 5, "max_window_layers": 1},
    {
        "model_type": "qwen3",
        **SMALL,
        **WINDOW,
        "attention_bias": True,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
]


def on_meta(fields, **options):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields), **options)


@pytest.mark.parametrize("fields", MODELS)
def test_parameters_and_windows_are_those_of_the_stock_model(fields):
    model, shape = on_meta(fields), Shape.from_fields(fields)
    assert shape.parameters == model.num_parameters()
    everywhere = model.config.sliding_window if fields["model_type"] == "mistral" else None
    layers = model.model.layers
    assert shape.windows == tuple(
        getattr(x.self_attn, "sliding_window", everywhere) for x in layers
    )


@pytest.mark.parametrize("model_type", [*FAMILIES, "gemma3_text", "gpt_neox", "mixtral"])
def test_the_known_fields_and_defaults_are_those_of_transformers(model_type):
    config_class = type(AutoConfig.for_model(model_type))
    own = {
        field.name: field.default
        for field in dataclasses.fields(config_class)
        if field.name in vars(config_class)["__annotations__"]
    }
    assert defaults_of(model_type) == own


@pytest.mark.parametrize("window", [None, 5, 99])
def test_flops_are_the_counted_matmuls_less_the_masked_pairs(window):
    fields, length = {"model_type": "mistral", **SMALL, "sliding_window": window}, 12
    config = AutoConfig.for_model(**fields)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        output = model(torch.zeros(1, length, dtype=torch.long), output_attentions=True)
        output.logits.sum().backward()
    by_operator = counter.get_flop_counts()["Global"]
    seen = (output.attentions[0] > 0).double().mean().item()
    expected = by_operator[torch.ops.aten.mm] + by_operator[torch.ops.aten.bmm] * seen
    assert Shape.from_fields(fields).flops_per_token(length) * length == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize(
    "fault",
    [
        {"hidden_size": "64"},
        {"hidden_size": None},
        {"num_attention_heads": 0},
        {"num_hidden_layers": 10**9},
        {"vocab_size": True},
        {"tie_word_embeddings": "false"},
        {"layer_types": ["full_attention"]},
    ],
)
def test_a_bad_size_is_refused_by_name(fault):
    with pytest.raises(UserError, match=next(iter(fault))):
        Shape.from_fields({"model_type": "qwen3", **SMALL, **fault})
