"""What a model does with positions: how many it can hold, and RoPE that scales by length."""

import copy
import inspect
import re
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from flame.errors import UserError
from flame.models.build import block_names, build_on_meta
from flame.models.general import call_model
from flame.models.libraries import package_of
from flame.models.probe import fill_for_probing

_LIMIT_FIELD = re.compile(r"max_\w*(position|seq)\w*|n_positions|block_size|context_length")
# A limit is shrunk to this, so that a probe beyond it is still short.
PROBED_LIMIT = 64
# Some models keep a few positions for themselves.
MARGIN = 8


class _BlockDone(Exception):
    pass


def check_length(model: PreTrainedModel, seq_len: int, trust_remote_code: bool) -> None:
    """Refuse rows that a table of positions, or a stored mask, is too short for."""
    if package_of(type(model)) == "fla":  # Its kernels need a GPU, and its tables grow.
        return
    tables = sum(isinstance(module, nn.Embedding) for module in model.modules()) - 1
    for field, limit in model.config.get_text_config().to_dict().items():
        is_limit = _LIMIT_FIELD.fullmatch(field) and type(limit) is int and limit > 0
        if not is_limit or seq_len <= limit - (MARGIN if tables else 0):
            continue
        most = _most_positions(model, field, limit, seq_len, trust_remote_code)
        if most < seq_len:
            raise UserError(
                f"training.seq_len is {seq_len}, but this {model.config.model_type} model holds "
                f"only {most} positions. Lower it, or raise the model's {field} ({limit})."
            )


def _most_positions(
    model: PreTrainedModel, field: str, limit: int, seq_len: int, trust_remote_code: bool
) -> int:
    """Up to `seq_len`. On a CPU, since a GPU does not survive an index out of range."""
    config, cut = copy.deepcopy(model.config), max(limit - PROBED_LIMIT, 0)
    setattr(config.get_text_config(), field, limit - cut)
    try:
        probed = build_on_meta(config, trust_remote_code)
    except UserError:
        return seq_len
    fill_for_probing(probed, torch.device("cpu"), torch.float32)

    def stop(*_: Any) -> None:
        raise _BlockDone

    for name in block_names(probed)[:1]:
        probed.get_submodule(name).register_forward_hook(stop)
    longest = min(seq_len, limit + MARGIN)
    for length in range(longest, max(limit - MARGIN, 1) - 1, -1):
        with suppress(Exception):
            with suppress(_BlockDone), torch.no_grad():
                call_model(probed.eval(), "position_ids", torch.full((1, length - cut), 3))
            return seq_len if length == longest else length
    return seq_len  # It fails for another reason, which the other probes name.


def scale_rope_by_document(model: nn.Module, longest: int) -> None:
    """Dynamic RoPE and LongRoPE scale by the largest position, which may be another document's."""
    for module in model.modules():
        is_rotary = list(module.buffers(recurse=False)) and not list(module.parameters())
        if is_rotary and _scales_by_length(copy.deepcopy(module), longest):
            module.forward = partial(_angles_by_document, module)


def _scales_by_length(rotary: nn.Module, longest: int) -> bool:
    if "position_ids" not in inspect.signature(rotary.forward).parameters:
        return False
    for kind in [[each] for each in getattr(rotary, "layer_types", ())] or [[]]:
        with suppress(Exception):  # It takes other arguments, so it is no RoPE that we can wrap.
            alone, beside = (
                rotary(torch.zeros(1), torch.tensor([[1, last]]), *kind)[-1][..., 0, :]
                for last in (1, longest - 1)
            )
            if not torch.allclose(alone, beside, rtol=1e-6, atol=0):
                return True
    return False


def _angles_by_document(
    rotary: nn.Module, hidden: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Each document gets the angles that it would get alone."""

    def angles(length: int) -> Any:
        places = torch.arange(length, device=position_ids.device)[None]
        return type(rotary).forward(rotary, hidden, places, *args, **kwargs)

    # Multimodal RoPE has a first axis, along which the positions of text are equal.
    positions = position_ids if position_ids.ndim == 2 else position_ids[0]
    documents = (positions.flatten() == 0).cumsum(0) - 1
    lengths, of_document = documents.bincount().unique(return_inverse=True)
    # Dynamic RoPE keeps the scale of its longest call until a short one, so these ascend.
    angles(1)
    tables = [angles(length) for length in lengths.tolist()]
    rows = (lengths.cumsum(0) - lengths)[of_document][documents].view_as(positions) + positions
    if isinstance(tables[0], Tensor):  # Complex numbers, in place of cosines and sines.
        return torch.cat(tables, 1)[0, rows]
    return tuple(torch.cat(parts, 1)[0, rows] for parts in zip(*tables, strict=True))
