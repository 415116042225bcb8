"""Running a small copy of a model to find the parameters that multiply a result, and to prove it.

A multiplier can be folded only into parameters that the result is linear in. They are sought from
the end backwards: the last parameter that still matters is set to zero, if the result is linear in
it, until no parameter matters. So Llama's branches are found to end in their projections, and
Gemma's and OLMo 2's in the gains of the norms behind those.
"""

import math
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from flame.models.check.probes import (
    LOSS_TOKENS,
    PACKED_TOKENS,
    differs,
    own_randomness,
    sample_ids,
)
from flame.models.libraries import package_of
from flame.models.own_forward.split import call_block, split_call
from flame.models.own_forward.whole import call_model
from flame.models.roles.parts import NoRole, decoder_blocks

# Parameters that together multiply a result, each with the value at which it multiplies by 0. That
# is -1 for the gain of a norm that computes (1 + weight) * x, and 0 for any other.
Multipliers = Mapping[str, float]
# Large enough to bend a sigmoid, and to stand out from the rounding of the residual stream.
_STRETCH = 16


class Probe:
    """Experiments on one copy of a model, which has random weights."""

    def __init__(self, model: Any) -> None:
        # On fewer tokens fla runs other kernels, some of which have no backward pass.
        tokens = PACKED_TOKENS if package_of(type(model)) == "fla" else LOSS_TOKENS
        self._model, self._ids = model.eval(), sample_ids(model, tokens)
        blocks = {path: model.get_submodule(path) for path in decoder_blocks(model)}
        # A copy keeps one block of each kind, and the others have no weights.
        self._blocks = {path: block for path, block in blocks.items() if list(block.parameters())}

    def _run(self) -> Any:
        return call_model(self._model, "position_ids", self._ids)

    def _calls(self) -> dict[str, tuple[Tensor, dict[Any, Any]]]:
        """Run the model, and return the hidden state and the other arguments of each block."""
        calls: dict[str, tuple[Tensor, dict[Any, Any]]] = {}

        def note(path: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            hidden, others = split_call(args, kwargs)
            calls.setdefault(path, (hidden.clone(), others))

        with ExitStack() as hooks, torch.no_grad():
            for path, block in self._blocks.items():
                hooks.enter_context(
                    block.register_forward_pre_hook(partial(note, path), with_kwargs=True)
                )
            self._run()
        return calls

    def outputs(self, model: Any) -> Multipliers:
        """The parameters that end the residual branches of `model`, which this is a copy of."""
        found: dict[tuple[Any, ...], Multipliers | None] = {}
        for path, (hidden, others) in self._calls().items():
            if _kind(block := self._blocks[path]) not in found:
                run = partial(_block_output, block, hidden, others)
                found[_kind(block)] = _multipliers(block, run, hidden)
        outputs: dict[str, float] = {}
        for path in decoder_blocks(model):
            if not (own := found.get(_kind(model.get_submodule(path)))):
                raise NoRole(f"{path} is not its input plus branches that each end in weights")
            outputs |= {f"{path}.{name}": origin for name, origin in own.items()}
        return outputs

    def final_gains(self, names: Collection[str]) -> Multipliers:
        """Those of the named parameters that multiply the head's input, such as a norm's gain."""
        head, seen = self._model.get_output_embeddings(), []

        def run() -> Tensor:
            with head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
                self._run()
            return seen.pop()

        if not (gains := _multipliers(self._model, run, None, names)):
            raise NoRole(
                "its head is tied to the embedding (tie_word_embeddings), and no norm with a gain "
                "comes before it"
            )
        return gains

    def embedding_multiplier(self) -> tuple[float, float]:
        """What the forward multiplies embeddings by, and the power of the width that this is."""
        embedding = self._model.get_input_embeddings()

        def first_input(times: int) -> Tensor:
            with embedding.register_forward_hook(lambda _, args, rows: rows * times):
                return next(iter(self._calls().values()))[0].float().flatten()

        none, once, twice = map(first_input, (0, 1, 2))
        rows = embedding.weight[self._ids].flatten()
        # A norm or a projection that follows it sets the size anew.
        multiplier = _ratio(once - none, rows) if _ratio(twice - once, once - none) == 1 else None
        if multiplier is None or self._is_constant(multiplier):
            return multiplier or 1.0, 0.0
        if _is_near(multiplier, self._model.config.get_text_config().hidden_size ** 0.5):
            return multiplier, 0.5
        raise NoRole(f"it multiplies its embeddings by {multiplier:.3g}, by a rule of its own")

    def require_constant_logit_multiplier(self) -> None:
        """Refuse a multiplier around the head that may depend on the width, as MiniCPM's does."""
        head, results = self._model.get_output_embeddings(), []
        leaves = [part for part in self._model.modules() if not list(part.children())]
        with ExitStack() as hooks, torch.no_grad():
            for part in leaves:
                hooks.enter_context(part.register_forward_hook(lambda *seen: results.append(seen)))
            logits = self._run().logits
        for (_, _, before), (part, args, after) in pairwise(results):
            if part is head:
                # A median, since a soft cap bends the largest logits.
                behind = (logits / after).nanmedian().item() if logits.shape == after.shape else 1
                multiplier = (_ratio(args[0], before) or 1) * behind
                if not self._is_constant(multiplier):
                    raise NoRole(f"it multiplies its logits by {multiplier:.3g}, by its own rule")

    def require_block_like(self, other: Any) -> None:
        """Refuse a first block that computes otherwise in `other`, a model of another depth."""
        path, (hidden, others) = next(iter(self._calls().items()))
        own, twin = self._blocks[path], other.get_submodule(path).eval()
        for name, tensor in (*own.named_parameters(), *own.named_buffers()):
            owner, _, leaf = name.rpartition(".")
            setattr(twin.get_submodule(owner), leaf, tensor)
        if differs(*(_block_output(block, hidden, others) - hidden for block in (own, twin))):
            raise NoRole("its blocks already scale their branches by the number of layers")

    def _is_constant(self, multiplier: float) -> bool:
        """Whether a multiplier is 1, or a number that the config states, or the inverse of one."""
        fields = vars(self._model.config.get_text_config()).items()
        stated = [v for n, v in fields if type(v) in (int, float) and v and _scales(n)]
        return any(_is_near(multiplier, v) or _is_near(multiplier, 1 / v) for v in (1, *stated))


def _scales(field: str) -> bool:
    return "scal" in field or "multiplier" in field


def _is_near(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=0.02)


def _ratio(a: Any, b: Any) -> float | None:
    """The number that turns tensor `b` into `a`, if one does to within 5%. One near 1 is 1."""
    if not (isinstance(b, Tensor) and a.shape == b.shape and b.any()):
        return None
    a, b = a.float(), b.float()
    ratio = ((a * b).sum() / b.square().sum()).item()
    if (a - ratio * b).norm() > 0.05 * a.norm():
        return None
    return 1.0 if _is_near(ratio, 1) else ratio


def _kind(block: nn.Module) -> tuple[Any, ...]:
    return type(block), *(name for name, _ in block.named_parameters())


def _block_output(block: nn.Module, hidden: Tensor, others: dict[Any, Any]) -> Tensor:
    output = call_block(block, hidden.clone(), others)  # Some blocks add in place.
    return output if isinstance(output, Tensor) else output[0]


def _multipliers(
    module: nn.Module,
    run: Callable[[], Tensor],
    rest: Tensor | None,
    names: Collection[str] | None = None,
) -> Multipliers | None:
    """Find parameters of `module` that `run()` is linear in, and whose zeros leave only `rest`.

    Only those with `names` are tried. Without a `rest`, nothing may be left.
    """
    parameters = {n: p for n, p in module.named_parameters() if names is None or n in names}
    values = {name: parameter.data for name, parameter in parameters.items()}
    witnesses = list(module.parameters()) if rest is not None else [*parameters.values()]
    witnesses += [module.get_input_embeddings().weight] if rest is None else []  # type: ignore[operator]

    def put(group: list[str], times: float, origin: float = 0.0) -> None:
        for name in group:
            parameters[name].data = origin + times * (values[name] - origin)

    def result(group: list[str], times: float) -> Tensor:
        put(group, times)
        with torch.no_grad():
            return run().float()

    def live_at(group: list[str], origin: float) -> list[Tensor]:
        put(group, 0, origin)
        return _live(witnesses, run)

    zeroed: list[tuple[list[str], float]] = []
    tried: set[str] = set()
    name_of: dict[Tensor, str] = {parameter: name for name, parameter in parameters.items()}
    try:
        live = _live(witnesses, run)
        while name := next((n for p in live if (n := name_of.get(p)) and n not in tried), None):
            # Experts in a list go together, since a few tokens do not reach them all.
            group = [each for each in parameters if _listed(module, each) == _listed(module, name)]
            tried.update(group)
            none, some, more = (result(group, n * _STRETCH) for n in range(3))
            if _ratio(more - some, some - none) != 1:
                put(group, 1)
                continue
            origins = (0.0, -1.0) if values[name].ndim == 1 else (0.0,)
            left = {origin: live_at(group, origin) for origin in origins}
            origin = min(left, key=lambda each: len(left[each]))
            put(group, 0, origin)
            zeroed.append((group, origin))
            live = left[origin]
        last = result([], 0)
        if last.any() if rest is None else differs(last, rest.float()):
            return None
        found: dict[str, float] = {}
        for group, origin in zeroed:
            # One that only acts on another's result, as in y + conv(y), would square the fold.
            if not result(group, 1).equal(last):
                put(group, 0, origin)
                found |= dict.fromkeys(group, origin)
        return found
    finally:
        for name, value in values.items():
            parameters[name].data = value


def _live(parameters: list[Any], run: Callable[[], Tensor]) -> list[Tensor]:
    """The parameters that the result of `run` changes with, from the last used to the first."""
    live: list[Tensor] = []

    def note(parameter: Any) -> None:
        if parameter.grad.any():
            live.append(parameter)
        parameter.grad = None

    with ExitStack() as stack:
        stack.enter_context(own_randomness(parameters[0].device))
        for parameter in parameters:
            stack.callback(parameter.requires_grad_().requires_grad_, False)
            stack.enter_context(parameter.register_post_accumulate_grad_hook(note))
        result = run()
        result.backward(torch.randn_like(result))
    return live


def _listed(module: nn.Module, name: str) -> list[str]:
    """A parameter's name in parts, without its place in any list of modules."""
    parts = name.split(".")
    parents = (module.get_submodule(".".join(parts[:n])) for n in range(len(parts)))
    return [p for p, up in zip(parts, parents, strict=True) if not isinstance(up, nn.ModuleList)]
