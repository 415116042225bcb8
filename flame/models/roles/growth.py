"""How a model's own rule for initial weights depends on its width and its depth.

GPT-2's outputs start smaller in a deeper model, and torch's default makes a wider layer's weights
smaller. [scaling] has to know, or it would scale them twice.
"""

import copy
import math
import re
from collections.abc import Collection
from typing import Any

import torch

from flame.errors import UserError
from flame.models.check.derive import CPU, Build
from flame.models.check.shrink import SMALL_VOCABULARY, Shrink
from flame.models.roles.parts import NoRole, decoder_blocks
from flame.models.weights.initial import initial_weights

_WIDTH = re.compile(
    r"(hidden|intermediate|embedding|head)_size|_dim$|_width$|_rank$|^(d_model|d_ff|dff|n_embd)$"
    r"|^n_inner$|^kv_channels$"
)
# Up to this width, the twin is the wider of the two models, and above it the narrower.
_SMALL_WIDTH = 256


def deeper(config: Any) -> Any:
    """A copy of a config with twice the layers. It is fit to be built, but may not run."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    fields, depth = vars(text), text.num_hidden_layers
    for name, value in fields.items():
        is_by_layer = isinstance(value, list | tuple) and len(value) == depth
        is_count = value == depth and re.search("layers?$|blocks$", name)
        if is_by_layer or is_count:
            fields[name] = 2 * value
    return config


def _wider(config: Any, multiple: float) -> Any:
    config = copy.deepcopy(config)
    fields = vars(config.get_text_config())
    for name, value in fields.items():
        if type(value) is int and value > 0 and _WIDTH.search(name):
            fields[name] = math.ceil(value * multiple)
    return config


def width_powers(build: Build, config: Any, names: Collection[str]) -> dict[str, float]:
    """For each named parameter, the power of the width that its initial size is proportional to."""
    multiple = 4 if config.get_text_config().hidden_size <= _SMALL_WIDTH else 1 / 4
    return _powers(build, config, _wider(config, multiple), multiple, names)


def depth_powers(build: Build, config: Any, names: Collection[str]) -> dict[str, float]:
    """For each named parameter, the power of the depth that its initial size is proportional to."""
    return _powers(build, config, deeper(config), 2, names)


def _powers(
    build: Build, config: Any, twin: Any, multiple: float, names: Collection[str]
) -> dict[str, float]:
    # Narrow MLPs would hide a rule by fan-in, unless both are cut alike.
    model, other = (Shrink(vocabulary=SMALL_VOCABULARY).config(each) for each in (config, twin))
    model = build(model, None)
    blocks = decoder_blocks(model)
    # One block's parameter speaks for those of the same name in the others.
    kinds: dict[tuple[bool, str], str] = {}
    first = {}
    for name in names:
        block = next((f"{path}." for path in blocks if name.startswith(f"{path}.")), "")
        first[name] = kinds.setdefault((bool(block), name.removeprefix(block)), name)
    own = _sizes(model, kinds.values())
    try:
        others = _sizes(build(other, None), kinds.values())
        ratios = {name: others[name] / size if size else 1 for name, size in own.items()}
    except (UserError, KeyError) as error:
        reason = "it cannot be built at another size, to see how its initial weights change"
        raise NoRole(reason) from error
    # Rules go by powers of a square root, so rounding removes the noise of the draws.
    return {name: round(2 * math.log(ratios[first[name]] or 1, multiple)) / 2 for name in names}


def _sizes(model: Any, names: Collection[str]) -> dict[str, float]:
    weights = initial_weights(model, set(names), 0, CPU)
    return {name: torch.linalg.vector_norm(w).item() / w.numel() ** 0.5 for name, w in weights}
