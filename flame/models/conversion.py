"""transformers' conversion of stored weights, such as the fusing of experts, a tensor at a time."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

Shape = tuple[int, ...]
# By name: a tensor's shape, and what reads it.
Found = dict[str, tuple[Shape, Callable[[], torch.Tensor]]]


def converted(stored: Found, model: PreTrainedModel) -> Found:
    """Under the model's names. Nothing is read until it is asked for."""
    steps, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    found: Found = {}
    sources: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=dot_natural_key):  # Expert 2 comes before expert 10.
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, wanted
        )
        if name in wanted and pattern is not None:
            sources.setdefault(name, []).append((key, pattern))
        else:
            found[name if name in wanted else key] = stored[key]

    def convert(name: str, read: Callable[[str], torch.Tensor]) -> dict[str, Any]:
        converter = copy.deepcopy(by_pattern[sources[name][0][1]])
        for key, pattern in sources[name]:
            converter.add_tensor(name, key, pattern, partial(read, key))  # type: ignore[arg-type]
        results = converter.convert(name, model, model.config)
        return {target: t[0] if isinstance(t, list) else t for target, t in results.items()}

    def read_converted(name: str, target: str) -> torch.Tensor:
        return convert(name, lambda key: stored[key][1]())[target]

    for name in sources:
        blanks = convert(name, lambda key: torch.empty(stored[key][0], device="meta"))
        found |= {n: (tuple(t.shape), partial(read_converted, name, n)) for n, t in blanks.items()}
    return found
