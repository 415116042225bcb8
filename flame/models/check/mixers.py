"""Finding how a block splits by head, from which weights each head's result depends on."""

from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from flame.families.family import Cut, Mixer
from flame.models.experts import fused_experts
from flame.models.own_forward.sizes import LINEAR
from flame.models.own_forward.split import call_block, split_call, standing_in


class NoSplit(Exception):
    """The model cannot be split. The message says why not."""


def find_mixers(
    block: nn.Module, hidden: Tensor, others: dict[Any, Any], parts: int
) -> list[Mixer]:
    """A block's attention layers and MLPs, with how each of their weights is cut.

    `block` has random weights, and takes these inputs. Its heads are to divide into `parts`.
    """
    # A layer of experts works on each token alone, so it needs no split.
    routed = {path.rpartition(".")[0] for path in fused_experts(block)} - {""}
    paths = list(_mixer_paths(block, "", routed))
    inside = tuple(f"{path}." for path in (*paths, *routed))
    for name, module in block.named_modules():
        if isinstance(module, LINEAR) and not name.startswith(inside):
            raise NoSplit(
                f"its {name} is in no module with the other layers of its attention or MLP"
            )
    found = []

    def note(path: str, mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        found.append(_mixer(path, mixer, *split_call(args, kwargs), parts))
        return mixer(*args, **kwargs)

    with standing_in(block, {path: partial(note, path) for path in paths}):
        call_block(block, hidden, others)
    return found


def _mixer_paths(module: nn.Module, path: str, routed: set[str]) -> Iterator[str]:
    for name, child in module.named_children():
        if (inner := f"{path}{name}") in routed:
            continue
        if sum(isinstance(part, LINEAR) for part in child.children()) > 1:
            yield inner
        else:
            yield from _mixer_paths(child, f"{inner}.", routed)


def _mixer(path: str, mixer: Any, hidden: Tensor, others: dict[Any, Any], parts: int) -> Mixer:
    inputs: list[tuple[str, Tensor]] = []
    modules = dict(mixer.named_modules())
    norms = [name for name, module in modules.items() if _is_norm(module)]
    weights = dict(mixer.named_parameters())
    with ExitStack() as stack:
        stack.callback(mixer.requires_grad_().requires_grad_, False)
        for name, module in modules.items():
            if isinstance(module, LINEAR):
                note = partial(lambda name, _, args: inputs.append((name, args[0])), name)
                stack.enter_context(module.register_forward_pre_hook(note))
        stack.enter_context(standing_in(mixer, dict.fromkeys(norms, _only_scaled)))
        stack.enter_context(torch.enable_grad())
        # Unrelated tokens and their opposites, so that some token passes each ReLU.
        noise = torch.randn_like(hidden)
        noise[1::2] = -noise[:-1:2]
        call_block(mixer, noise, others)
        last, joined = inputs[-1]
        # Unlike a small gradient, a NaN survives cancellation and underflow.
        marked = torch.zeros_like(joined)
        marked[..., : joined.shape[-1] // parts] = torch.nan
        gradients = torch.autograd.grad(joined, list(weights.values()), marked, allow_unused=True)
    cuts = {f"{last}.weight": Cut(int(isinstance(modules[last], nn.Linear)))}
    for name, gradient in zip(weights, gradients, strict=True):
        if gradient is not None and (cut := _cut(f"{path}.{name}", gradient.isnan(), parts)):
            cuts[name] = cut
    wide = [name for name in norms if f"{name}.weight" in cuts]
    if len(cuts) == 1:
        raise NoSplit(f"each head of its {path} depends on all of that module's weights")
    kept = {
        f"{path}.{name}": cut for name, cut in cuts.items() if name.rpartition(".")[0] not in wide
    }
    return Mixer(path, f"{path}.{last}", kept, tuple(f"{path}.{name}" for name in wide))


def _is_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return "Norm" in type(module).__name__ and isinstance(weight, Tensor) and weight.ndim == 1


def _only_scaled(norm: Any, values: Tensor, *gates: Any, **named: Any) -> Tensor:
    """Stand in for a norm's forward, applying only its weight and any gates.

    The real norm's statistics would make every output depend on every input, and so hide the heads.
    """
    for gate in (*gates, *named.values()):
        values = values * gate if isinstance(gate, Tensor) else values
    return values * norm.weight


def _cut(name: str, is_reached: Tensor, parts: int) -> Cut | None:
    """Work out how to cut the weight `name` into `parts`, or return None if it stays whole.

    `is_reached` marks the weight's entries that the first group of heads depends on.
    """
    if is_reached.all() or not is_reached.any():
        return None
    for dimension, size in enumerate(is_reached.shape):
        along = is_reached.movedim(dimension, 0).reshape(size, -1).any(1)
        values, runs = along.unique_consecutive(return_counts=True)
        own, others = runs[::2], runs[1::2]
        if values[0] and len(own) == len(others) and others.equal(own * (parts - 1)):
            return Cut(dimension, tuple(Fraction(run * parts, size) for run in own.tolist()))
    raise NoSplit(f"its heads share parts of {name}")
