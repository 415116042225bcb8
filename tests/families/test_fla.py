import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM

from flame.errors import UserError
from flame.families.fla import stock_parameter_name, translate, translation_notices

FLA = {
    "model_type": "transformer",
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_heads": 4,
    "num_kv_heads": 2,
    "vocab_size": 20,
    "rope_theta": 50,
    "norm_eps": 1e-5,
}


def fla_weights(fields):
    """Random weights under fla's names."""
    shapes = {"model.embeddings.weight": (20, 32), "model.norm.weight": (32,)}
    shapes["lm_head.weight"] = (20, 32)
    block = {"attn_norm.weight": (32,), "mlp_norm.weight": (32,), "attn.o_proj.weight": (32, 32)}
    block |= {"mlp.gate_proj.weight": (256, 32), "mlp.up_proj.weight": (256, 32)}
    block["mlp.down_proj.weight"] = (32, 256)
    for name, width in {"q": 32, "k": 16, "v": 16}.items():
        block[f"attn.{name}_proj.weight"] = (width, 32)
        if fields.get("qkv_bias"):
            block[f"attn.{name}_proj.bias"] = (width,)
        if fields.get("qk_norm") and name != "v":
            block[f"attn.{name}_norm.weight"] = (8,)
    shapes |= {f"model.layers.{i}.{name}": size for i in (0, 1) for name, size in block.items()}
    generator = torch.Generator().manual_seed(0)
    return {name: 0.3 * torch.randn(size, generator=generator) for name, size in shapes.items()}


def fla_logits(fields, weights, ids):
    """fla's transformer written out, since its own forward needs flash-attn and a GPU."""

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], 1e-5)

    def linear(x, name):
        return F.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    places = torch.arange(len(ids))
    turns = torch.polar(torch.ones(1), places[:, None] * 50 ** (-torch.arange(4) / 4))
    distance = places[:, None] - places
    visible = (distance >= 0) & (distance < fields.get("window_size", len(ids)))
    x = weights["model.embeddings.weight"][ids]
    for layer in ("model.layers.0", "model.layers.1"):
        normed, heads = norm(x, f"{layer}.attn_norm"), []
        for name in "qkv":
            head = linear(normed, f"{layer}.attn.{name}_proj").unflatten(1, (-1, 8)).transpose(0, 1)
            if name != "v":
                head = norm(head, f"{layer}.attn.{name}_norm") if fields.get("qk_norm") else head
                turned = torch.complex(*head.chunk(2, -1)) * turns
                head = torch.cat([turned.real, turned.imag], -1)
            heads.append(head)
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=visible, enable_gqa=True)
        x = x + linear(mixed.transpose(0, 1).flatten(1), f"{layer}.attn.o_proj")
        normed = norm(x, f"{layer}.mlp_norm")
        gate, up = (linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x = x + linear(F.silu(gate) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "lm_head")


@pytest.mark.parametrize(
    ("extra", "model_type"),
    [
        ({}, "llama"),
        ({"window_size": 3}, "mistral"),
        ({"qkv_bias": True}, "qwen2"),
        ({"qkv_bias": True, "window_size": 3}, "qwen2"),
        ({"qk_norm": True}, "qwen3"),
        ({"qk_norm": True, "window_size": 3}, "qwen3"),
    ],
)
def test_the_stock_model_computes_what_flas_does(extra, model_type):
    fields = FLA | extra
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**translate(fields)))
    assert model.config.model_type == model_type
    weights, ids = fla_weights(fields), torch.arange(9) * 7 % 20
    model.load_state_dict({stock_parameter_name(name): w for name, w in weights.items()})
    torch.testing.assert_close(model(ids[None]).logits[0], fla_logits(fields, weights, ids))


def test_what_the_file_leaves_out_is_flas_default():
    config = AutoConfig.for_model(**translate({"model_type": "transformer", "qk_norm": True}))
    assert (config.hidden_size, config.num_hidden_layers, config.vocab_size) == (2048, 24, 32000)
    assert (config.num_key_value_heads, config.head_dim, config.intermediate_size) == (32, 64, 5632)
    assert (config.rms_norm_eps, config.initializer_range) == (1e-6, 0.02)
    assert (config.bos_token_id, config.eos_token_id, config.tie_word_embeddings) == (1, 2, False)
    assert config.rope_parameters["rope_theta"] == 10000


@pytest.mark.parametrize(("pad", "padding_row"), [(1, None), (2, None), (0, 0)])
def test_the_bos_and_eos_embeddings_are_never_held_at_zero(pad, padding_row):
    config = AutoConfig.for_model(**translate(FLA | {"pad_token_id": pad}))
    assert AutoModelForCausalLM.from_config(config).model.embed_tokens.padding_idx == padding_row


def test_speed_hints_and_the_records_of_save_pretrained_change_nothing():
    extra = {"fuse_norm": True, "attention_bias": False, "elementwise_affine": True}
    extra |= {"architectures": ["TransformerForCausalLM"], "torch_dtype": "bfloat16"}
    extra |= {"_name_or_path": "x", "hidden_ratio": None, "window_size": None}
    assert translate(FLA | extra) == translate(FLA)
    assert "fuse_*" in translation_notices(FLA | extra)[0]


def test_a_qk_norm_epsilon_that_is_not_flas_is_announced():
    assert len(translation_notices(FLA | {"qk_norm": True})) == 1
    assert "1e-05" in translation_notices(FLA | {"qk_norm": True, "norm_eps": 1e-6})[1]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"elementwise_affine": False}, "elementwise_affine"),
        ({"use_l2warp": True}, "use_l2warp"),
        ({"attnres_block_size": 2}, "attnres_block_size"),
        ({"hidden_act": "powlu"}, "hidden_act"),
        ({"qkv_bias": True, "qk_norm": True}, "both qkv_bias and qk_norm"),
        ({"num_head": 8}, r"mean num_heads\?"),
        ({"num_heads": 5}, "Use 4 or 8 heads"),
        ({"rope_theta": None}, "rope_theta"),
    ],
)
def test_what_has_no_stock_equal_is_refused(extra, message):
    with pytest.raises(UserError, match=message):
        translate(FLA | extra)
