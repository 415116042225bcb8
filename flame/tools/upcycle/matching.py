"""Finding the stock mixture of experts that computes what a dense model does, and its weights."""

import inspect
import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedModel

from flame.errors import UserError
from flame.models.build import block_names, build_on_meta, stored_tensors
from flame.models.check.shrink import narrow
from flame.models.experts import fused_experts
from flame.models.weights.pretrained import Readers
from flame.seeds import derive_seed

logger = logging.getLogger(__name__)

# The types to try, with the most widely served first. Logits decide which one matches.
MIXTURES = (
    *("mixtral", "qwen2_moe", "qwen3_moe", "granitemoe", "granitemoe_swa", "flex_olmo"),
    *("ernie4_5_moe", "hunyuan_v1_moe", "cohere2_moe", "lfm2_moe", "qwen3_5_moe_text"),
)
# The types' own default, 0.001, leaves a new router far from even.
AUX_LOSS_COEF = 0.01
# Some types cannot do without a shared expert. It is narrow, and starts with an output of zero.
_SHARED_WIDTH = 256
_MLP_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# Of the largest logit. Rounding gives about 1e-6.
_TOLERANCE = 1e-4
_PROBE_WINDOW, _PROBE_LENGTH = 4, 12


def matching_mixture(
    source: str, dense: PreTrainedModel, experts: int, active: int, trusted: bool
) -> PreTrainedModel:
    """The first of the stock mixtures whose small copy has the logits of `dense`'s, on meta."""
    start = f"No stock mixture of experts matches {source}, a {dense.config.model_type} model"
    if not _mlps(dense):
        raise UserError(f"{start}: its MLPs have no separate gate, up and down matrices.")
    misses = [(math.inf, MIXTURES[0], "does not take its config")]
    for kind in filter(CONFIG_MAPPING.__contains__, MIXTURES):
        try:
            with torch.device("meta"):
                mixture = _mixture(kind, dense, experts, active)
        except Exception:  # Config classes refuse another type's values with many exception types.
            continue
        if unlike := _unlike_tensors(mixture, dense):
            misses.append(
                (len(unlike), kind, f"differs in {len(unlike)} tensors, such as {unlike[0]}")
            )
        elif (error := _error_of_logits(kind, dense, trusted)) < _TOLERANCE:
            logger.info("As %s, a small copy has the same logits, to %.0e.", kind, error)
            return mixture
        else:
            own = _own_fields(dense.config)
            lost = [name for name in own if own[name] and not hasattr(mixture.config, name)]
            lacks = f", and has no setting {' or '.join(lost)}" if lost else ""
            misses.append((0, kind, f"gives logits that are off by {error:.2%}{lacks}"))
    _, kind, cause = min(misses, key=lambda miss: miss[0])
    raise UserError(f"{start}. The nearest, {kind}, {cause}. Choose another model.")


def mixture_weights(
    mixture: PreTrainedModel, dense: PreTrainedModel, weights: Mapping[str, Tensor], seed: int
) -> Readers:
    """A reader for each tensor of `mixture`, in which every expert is `dense`'s MLP."""
    shapes = {name: tensor.shape for name, tensor in mixture.state_dict().items()}

    def copies(name: str, *parts: str) -> Tensor:
        return torch.cat([weights[part] for part in parts]).expand(shapes[name]).contiguous()

    def new(name: str) -> Tensor:
        """A router, a routing bias or a part of a shared expert."""
        if len(shapes[name]) == 1 or name.endswith(("bias", "down_proj.weight")):
            return torch.zeros(shapes[name])
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        return torch.randn(shapes[name], generator=generator) * mixture.config.initializer_range

    readers = {n: partial(weights.__getitem__ if n in weights else new, n) for n in shapes}
    for path, (gate, up, down) in zip(fused_experts(mixture), _mlps(dense), strict=True):
        readers[f"{path}.gate_up_proj"] = partial(copies, f"{path}.gate_up_proj", gate, up)
        readers[f"{path}.down_proj"] = partial(copies, f"{path}.down_proj", down)
    return readers


def _mlps(dense: PreTrainedModel) -> list[list[str]]:
    """The names of each block's gate, up and down matrices."""
    names = dense.state_dict()
    spellings = (
        [f"{block}.{child}.{matrix}.weight" for matrix in matrices]
        for block in block_names(dense)
        for child, _ in dense.get_submodule(block).named_children()
        for matrices in _MLP_NAMES
    )
    return [mlp for mlp in spellings if all(name in names for name in mlp)]


def _unlike_tensors(mixture: PreTrainedModel, dense: PreTrainedModel) -> list[str]:
    """The tensors, beside the MLPs and what replaces them, that only one has in that shape."""
    mlps, experts = _mlps(dense), fused_experts(mixture)
    if len(mlps) != len(experts):
        return [name for mlp in mlps for name in mlp]
    layers = tuple(path.rpartition(".")[0] + "." for path in experts)
    ours = {(n, t.shape) for n, t in mixture.state_dict().items() if not n.startswith(layers)}
    theirs = {(n, t.shape) for n, t in dense.state_dict().items() if not any(n in m for m in mlps)}
    return sorted({name for name, _ in ours ^ theirs})


def _own_fields(config: Any) -> dict[str, Any]:
    """The fields that a config's class declares. It keeps any others too, to no effect."""
    declared = {*inspect.signature(type(config)).parameters, "head_dim", "pad_token_id"}
    fields = config.to_dict()
    return {n: fields[n] for n in sorted(declared - {"architectures", "dtype"}) if n in fields}


def _mixture(
    kind: str, dense: PreTrainedModel, experts: int, active: int, **options: Any
) -> PreTrainedModel:
    """A mixture with `dense`'s settings, experts in every block, and routing weights of sum 1."""
    fields, names = _own_fields(dense.config), dense.state_dict()
    width = len(names[_mlps(dense)[0][0]])
    head = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    implied = {
        "use_sliding_window": bool(fields.get("sliding_window")),
        "qkv_bias": any(name.endswith("q_proj.bias") for name in names),
        "attention_multiplier": head**-0.5,
        "tie_word_embeddings": len(stored_tensors(dense)) < len(names),
    }
    routing = {
        **dict.fromkeys(("num_local_experts", "num_experts", "moe_num_experts"), experts),
        **dict.fromkeys(("num_experts_per_tok", "moe_k", "moe_topk"), active),
        **dict.fromkeys(("intermediate_size", "moe_intermediate_size"), width),
        **dict.fromkeys(("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"), 0),
        "moe_num_shared_experts": 0,
        "shared_expert_intermediate_size": min(width, _SHARED_WIDTH),
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
    }
    config_class: Any = CONFIG_MAPPING[kind]
    taken = inspect.signature(config_class).parameters
    settings = {n: v for n, v in (implied | fields | routing).items() if n in taken}
    settings |= {"head_dim": head, "router_aux_loss_coef": AUX_LOSS_COEF}
    return build_on_meta(config_class(**settings), **options)


def _error_of_logits(kind: str, dense: PreTrainedModel, trusted: bool) -> float:
    """How far a small float32 copy's logits are from its mixture's, as a share of the largest."""
    small = build_on_meta(_small_config(dense.config), trusted, attn_implementation="eager")
    trial = _mixture(kind, small, 4, 2, attn_implementation="eager", experts_implementation="eager")
    weights = _random_weights(small)
    upcycled = {name: read() for name, read in mixture_weights(trial, small, weights, 0).items()}
    found, expected = _logits(trial, upcycled), _logits(small, weights)
    return ((found - expected).abs().max() / expected.abs().max()).item()


def _small_config(config: Any) -> Any:
    """Two heads of the real size, in all the blocks: any of those may have settings of its own."""
    small = narrow(window=_PROBE_WINDOW).config(config)
    heads = {name: n for name, n in vars(small).items() if name.endswith("_heads") and n}
    small.hidden_size = 2 * config.hidden_size // heads.get("num_attention_heads", 2)
    small.update({name: 1 if "key_value" in name else 2 for name in heads})
    return small


def _random_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    """Weights under which each part of the model, even a norm's epsilon, shows in the logits."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        noise = torch.randn(tensor.shape, generator=generator)
        is_embedding = tensor is model.get_input_embeddings().weight
        scale = 0.005 if is_embedding else tensor.shape[-1] ** -0.5
        weights[name] = noise * scale if tensor.ndim > 1 else 1 + noise / 4
    return weights


@torch.no_grad()
def _logits(model: PreTrainedModel, weights: Mapping[str, Tensor]) -> Tensor:
    """The logits at the first positions, and at some up to the last, where RoPE may be scaled."""
    model.eval().load_state_dict(weights, assign=True)
    ids = torch.arange(_PROBE_LENGTH)[None]
    step = max(1, getattr(model.config, "max_position_embeddings", 0) // _PROBE_LENGTH)
    # Without a mask, a jump in the positions would begin another document.
    run = partial(model, ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return torch.cat([run(position_ids=positions).logits for positions in (ids, ids * step)])
