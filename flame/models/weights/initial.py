"""Initial weights that depend on the seed and on each module's name, never on the layout."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import PreTrainedModel

from flame.errors import UserError
from flame.models.build import SELF_INITIALISED, block_names, matrices_on_meta
from flame.models.libraries import without_idle_fla
from flame.seeds import derive_seed, seeded


def _block_constructors(meta_model: PreTrainedModel) -> dict[str, Callable[[], nn.Module]]:
    """Return, by block name, a function that constructs that block again with real storage.

    Some blocks initialise weights in their constructor, and on the meta device those values are
    lost. No module keeps its constructor's arguments, so they are noted while the model is built
    once more.
    """
    calls: dict[nn.Module, Callable[[], nn.Module]] = {}

    def noting(construct: Callable[..., None]) -> Callable[..., None]:
        def init(block: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            # The first call is that of the block's own class, and later ones of its bases.
            calls.setdefault(block, partial(type(block), *args, **kwargs))
            construct(block, *args, **kwargs)

        return init

    names = block_names(meta_model)
    with ExitStack() as stack, matrices_on_meta(), without_idle_fla():
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for kind in {type(meta_model.get_submodule(name)) for name in names}:
            stack.enter_context(patch.object(kind, "__init__", noting(kind.__init__)))
        twin = type(meta_model)(copy.deepcopy(meta_model.config))
    return {name: calls[twin.get_submodule(name)] for name in names}


@contextmanager
def _empty_is_nan() -> Iterator[None]:
    """Have torch.empty give NaNs, as it does in torch's deterministic mode."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)


def initial_weights(
    meta_model: PreTrainedModel, wanted: Collection[str], seed: int, device: torch.device
) -> Iterator[tuple[str, torch.Tensor]]:
    """The wanted parameters, whole, by the model's own rule. One block is in memory at a time."""
    blocks = set(block_names(meta_model))
    constructors = cache(partial(_block_constructors, meta_model))  # Few models need them.
    for unit, members in _units(meta_model, "", blocks):
        slots = {
            _join(member, leaf): (meta_model.get_submodule(member), leaf)
            for member in members
            for leaf, _ in meta_model.get_submodule(member).named_parameters(recurse=False)
        }
        if not any(name in wanted for name in slots):
            continue
        # Children come before parents, since a parent may rescale its children's weights.
        ruled = [*members, *_ancestors(unit)]
        with _materialised(slots.values(), device):
            _apply_rules(meta_model, ruled, seed, unit, device)
            if unit in blocks and _needs_constructor(meta_model.get_submodule(unit)):
                finished = _construct(meta_model, constructors, unit, seed, device)
                _apply_rules(
                    meta_model, [n for n in ruled if n not in finished], seed, unit, device
                )
            for name, (module, leaf) in slots.items():
                if name in wanted:
                    yield name, _checked(name, module, leaf, derive_seed(seed, name))


def _needs_constructor(block: nn.Module) -> bool:
    """Whether a block has weights that only its constructor sets.

    Most do not, and are spared its random numbers, which a CPU makes slowly.
    """
    is_own = any(hasattr(module, SELF_INITIALISED) for module in block.modules())
    return is_own or any(parameter.isnan().any() for parameter in block.parameters())


def _construct(
    meta_model: PreTrainedModel,
    constructors: Callable[[], dict[str, Callable[[], nn.Module]]],
    block: str,
    seed: int,
    device: torch.device,
) -> set[str]:
    """Copy a newly constructed block's parameters into the model's block named `block`.

    Returns the names of the modules that initialised themselves, which `_init_weights` must skip.
    """
    with torch.no_grad(), seeded(derive_seed(seed, block, "constructor"), device):
        with _empty_is_nan(), without_idle_fla():
            new = constructors()[block]().float()
        for name, value in new.named_parameters(block, remove_duplicate=False):
            meta_model.get_parameter(name).copy_(value)
    modules = new.named_modules(prefix=block)
    return {name for name, module in modules if getattr(module, "_is_hf_initialized", False)}


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def _ancestors(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _children_first(module: nn.Module, name: str) -> Iterator[str]:
    for child_name, child in module.named_children():
        yield from _children_first(child, _join(name, child_name))
    yield name


def _units(module: nn.Module, name: str, blocks: set[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield the groups of modules that are initialised together, as (name, module names).

    Each block is one group, and so is each largest module that contains no block.
    """
    if name and not any(block.startswith(f"{name}.") for block in blocks):
        yield name, list(_children_first(module, name))
        return
    for child_name, child in module.named_children():
        yield from _units(child, _join(name, child_name), blocks)
    yield name, [name]


@contextmanager
def _materialised(slots: Collection[tuple[nn.Module, str]], device: torch.device) -> Iterator[None]:
    originals = [getattr(module, leaf) for module, leaf in slots]
    for (module, leaf), original in zip(slots, originals, strict=True):
        if original.is_meta:
            value = torch.full_like(original, torch.nan, device=device)
        else:
            value = original.detach().to(device, copy=True)
        setattr(module, leaf, nn.Parameter(value, requires_grad=False))
    try:
        yield
    finally:
        for (module, leaf), original in zip(slots, originals, strict=True):
            setattr(module, leaf, original)


def _apply_rules(
    meta_model: PreTrainedModel, names: list[str], seed: int, unit: str, device: torch.device
) -> None:
    for name in names:
        # In a composite model, the nearest enclosing model's rule is the one that holds.
        enclosing = (meta_model.get_submodule(path) for path in [name, *_ancestors(name)])
        owner = next(module for module in enclosing if isinstance(module, PreTrainedModel))
        with torch.no_grad(), seeded(derive_seed(seed, unit, name), device):
            owner._init_weights(meta_model.get_submodule(name))


def _checked(name: str, module: nn.Module, leaf: str, seed: int) -> torch.Tensor:
    value: torch.Tensor = getattr(module, leaf)
    reset = getattr(module, "reset_parameters", None)
    if reset is not None and value.isnan().any():
        # The rule left this one to the constructor, whose choice for the others must not return.
        others = [(p, p.clone()) for p in module.parameters() if p is not value]
        with torch.no_grad(), seeded(seed, value.device):
            reset()
            for parameter, kept in others:
                parameter.copy_(kept)
    if value.isnan().any():
        raise UserError(f"The model's _init_weights gives {name} no value. Add a rule for it.")
    return value
