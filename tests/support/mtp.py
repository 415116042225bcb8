"""Multi-token prediction as DeepSeek-V3's paper has it, from a stock model's own modules."""

import copy
from contextlib import ExitStack, closing
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from flame.config.loading import load_config
from flame.data.tokenizers.tokenizer import load_tokenizer
from tests.models.architectures import DERIVED, HYBRIDS, MIXTURES
from tests.support.jobs import MODELS, TINY
from tests.support.reference import stock_model
from tests.support.streams import open_stream

_ROUTED = MIXTURES["qwen3_moe"]
_GLM = {n: v for n, v in _ROUTED.items() if n != "num_experts"} | {"head_dim": 8}
TYPES = {
    **{name: fields | {"num_hidden_layers": 4} for name, fields in MODELS.items()},
    **MIXTURES,
    **HYBRIDS,
    "gemma2": DERIVED["gemma2"],
    "olmo2": DERIVED["olmo2"],
    "glm4_moe": _GLM | {"model_type": "glm4_moe", "n_routed_experts": 4},
    "glm4_moe_lite": MIXTURES["deepseek_v3"] | {"model_type": "glm4_moe_lite"},
    # The extra block is like the first, which another pipeline rank holds.
    "mellum": _ROUTED
    | {"model_type": "mellum", "head_dim": 8, "sliding_window": 5, "num_mtp_layers": 1}
    | {"layer_types": ["sliding_attention", "full_attention"]},
    "ernie4_5_moe": {n: v for n, v in TINY.items() if n != "head_dim"}
    | {"model_type": "ernie4_5_moe", "num_hidden_layers": 2, "tie_word_embeddings": True}
    | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
}
# The block that the extra ones are like, where that is not the last.
LIKE = {"mellum": 0, "ernie4_5_moe": 0}
EOS, NO_LOSS = 256, -100


def with_extra_layers(fields, weights, layers):
    model = stock_model(fields, weights)
    body, width = model.model, model.config.hidden_size

    def layer():
        norms = {name: copy.deepcopy(body.norm) for name in ("enorm", "hnorm")}
        join = nn.ModuleDict(norms | {"eh_proj": nn.Linear(2 * width, width, bias=False)})
        like = range(len(body.layers))[LIKE.get(fields["model_type"], -1)]
        norm = body.norm if fields["model_type"] == "ernie4_5_moe" else copy.deepcopy(body.norm)
        block = type(body.layers[like])(model.config, like)
        return nn.ModuleDict({"join": join, "block": block, "norm": norm})

    model.mtp_layers = nn.ModuleList(layer() for _ in range(layers))
    assert model.load_state_dict(weights, strict=False).unexpected_keys == []
    return model


def logits_by_depth(model, ids):
    """The model's logits, then each extra layer's: entry i of depth k is for token i + k + 1."""
    body, config = model.model, model.config
    hidden = body(ids, use_cache=False).last_hidden_state
    states = [hidden]
    for depth, layer in enumerate(model.mtp_layers, 1):
        join, embedded = layer.join, body.embed_tokens(ids[:, depth:])
        joined = join.eh_proj(torch.cat([join.enorm(embedded), join.hnorm(hidden[:, :-1])], -1))
        # The stock forward makes the mask and the angles, for a model of this one block.
        with ExitStack() as stack:
            stack.enter_context(patch.dict(body._modules, layers=nn.ModuleList([layer.block])))
            stack.enter_context(patch.dict(body._modules, norm=layer.norm))
            if kinds := getattr(config, "layer_types", None):
                kind = kinds[LIKE.get(config.model_type, -1)]
                stack.enter_context(patch.object(config, "layer_types", [kind] * len(kinds)))
            places = torch.arange(depth, ids.shape[1])[None]
            hidden = body(inputs_embeds=joined, position_ids=places, use_cache=False)[0]
        states.append(hidden)
    cap = getattr(config, "final_logit_softcapping", None)
    return [(x / cap).tanh() * cap if cap else x for x in map(model.lm_head, states)]


def first_sequences(argv):
    """Step 1's sequences that attention keeps apart: ids, and for each whether it carries loss."""
    config = load_config(argv)
    tokenizer = load_tokenizer(config.model.tokenizer_path, False, config.model.special_tokens)
    rows = config.training.global_batch_size
    with closing(open_stream(config.training, tokenizer, global_rows=rows)) as stream:
        arrays = {name: torch.from_numpy(array) for name, array in next(stream).arrays.items()}
    ids, has_loss = arrays["input_ids"], (arrays["labels"] != NO_LOSS).roll(1, 1)
    if "position_ids" not in arrays:
        return list(ids), list(has_loss)
    starts = (arrays["position_ids"].flatten() == 0).nonzero()[1:, 0]
    return ids.flatten().tensor_split(starts), has_loss.flatten().tensor_split(starts)


def reference_losses(model, argv):
    """Step 1's cross-entropy and the extra layers' mean one, both over the next tokens' count."""
    ids, has_loss = (pad_sequence(each, batch_first=True) for each in first_sequences(argv))
    document = F.pad(ids[:, :-1] == EOS, (1, 0)).cumsum(1) * (not load_config(argv).training.varlen)
    losses = []
    for depth, logits in enumerate(logits_by_depth(model, ids)):
        ahead = depth + 1
        counted = has_loss[:, ahead:]
        if depth:
            counted = counted & (document[:, ahead:] == document[:, :-ahead])
        total = F.cross_entropy(logits[:, :-1][counted], ids[:, ahead:][counted], reduction="sum")
        losses.append(total / has_loss.sum())
    return losses[0], sum(losses[1:]) / len(losses[1:])
