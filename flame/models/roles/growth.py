"""How a model's own rule for initial weights depends on its width and its depth.

GPT-2's outputs start smaller in a deeper model, and torch's default makes a wider layer's weights
smaller. [scaling] has to know, or it would scale them twice.
"""

import math
import re
from collections.abc import Collection
from typing import Any

from flame.models.check.derive import CPU, Build
from flame.models.check.shrink import narrow
from flame.models.roles.parts import decoder_blocks
from flame.models.weights.initial import initial_weights

_WIDTH = re.compile(
    r"(hidden|intermediate|embedding|head)_size|_dim$|_width$|_rank$|^(d_model|d_ff|dff|n_embd)$"
    r"|^n_inner$|^kv_channels$"
)
_DEPTH = re.compile(r"(num_hidden|num|n|decoder)_(layers?|blocks)")
# A model above this width is measured on narrower copies, which spares time and memory.
_SMALL_WIDTH = 512


def set_depth(config: Any, layers: int) -> None:
    """Change the number of layers that a config states, and nothing that follows from it."""
    text = config.get_text_config()
    fields, depth = vars(text), text.num_hidden_layers
    fields |= {n: layers for n, v in fields.items() if v == depth and _DEPTH.fullmatch(n)}


def _resized(config: Any, multiple: float) -> Any:
    """A config for a small copy of the model, with every width times `multiple`."""
    config = narrow().config(config)
    fields = vars(config.get_text_config())
    multiple /= 1 if config.get_text_config().hidden_size <= _SMALL_WIDTH else 8
    for name, value in fields.items():
        if type(value) is int and value > 0 and _WIDTH.search(name):
            fields[name] = math.ceil(value * multiple)
    return config


def width_powers(build: Build, config: Any, names: Collection[str]) -> dict[str, float]:
    """For each named parameter, the power of the width that its initial size is proportional to."""
    own, wider = (_sizes(build(_resized(config, n), None), names) for n in (1, 4))
    return _powers(own, wider, 4)


def depth_powers(build: Build, config: Any, names: Collection[str]) -> dict[str, float]:
    """For each named parameter, the power of the depth that its initial size is proportional to."""
    own = _sizes(model := build(_resized(config, 1), None), names)
    set_depth(model.config, 2 * model.config.get_text_config().num_hidden_layers)
    return _powers(own, _sizes(model, names), 2)


def _powers(own: dict[str, float], other: dict[str, float], multiple: int) -> dict[str, float]:
    ratios = {name: other[name] / size for name, size in own.items() if size}
    # Rules go by powers of a square root, so rounding removes the noise of the draws.
    return {name: round(2 * math.log(ratio, multiple)) / 2 for name, ratio in ratios.items()}


def _sizes(model: Any, names: Collection[str]) -> dict[str, float]:
    """The RMS of each initial value. One block's speaks for the same name's in the others."""
    blocks = [f"{path}." for path in decoder_blocks(model)]
    kinds: dict[tuple[bool, str], str] = {}
    first = {}
    for name in names:
        block = next(filter(name.startswith, blocks), "")
        first[name] = kinds.setdefault((bool(block), name.removeprefix(block)), name)
    weights = initial_weights(model, set(kinds.values()), 0, CPU)
    sizes = {name: weight.norm().item() / weight.numel() ** 0.5 for name, weight in weights}
    return {name: sizes[first[name]] for name in names}
