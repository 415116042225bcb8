"""Giving a sharded model its storage."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn


def allocate(
    root: nn.Module,
    stages: Iterable[nn.Module],
    names: Mapping[str, str],
    home: torch.device,
    device: torch.device,
) -> dict[str, Tensor]:
    """Returns the stages' tensors by their stored names, as `names` gives them for `root`.

    Parameters go to `home` with no values. Buffers go to `device` and keep theirs.
    """
    held: set[nn.Module] = set()
    for stage in stages:
        modules = list(stage.modules())
        buffers = [(m, *entry) for m in modules for entry in m.named_buffers(recurse=False)]
        stage.to_empty(device=home)
        # to_empty leaves garbage in buffers, and RoPE's are in no checkpoint.
        for module, leaf, buffer in buffers:
            setattr(module, leaf, buffer.to(device))
        held.update(modules)

    tensors: dict[str, Tensor] = {}
    for name, stored in names.items():
        path, _, leaf = name.rpartition(".")
        module = root.get_submodule(path)
        if module in held:
            # Setting it again ties what to_empty has untied.
            setattr(module, leaf, tensors.setdefault(stored, getattr(module, leaf)))
    return tensors
