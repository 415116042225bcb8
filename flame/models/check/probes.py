"""Learning how a model computes by running it on a few tokens, in place of keeping lists."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from flame.errors import UserError
from flame.models.build import block_names, build_on_meta
from flame.models.documents import PackingInput, stock_packing
from flame.models.libraries import package_of
from flame.models.own_forward.attention import Kernels, eager_kernels
from flame.models.own_forward.split import split_call
from flame.models.own_forward.whole import call_model
from flame.plugins import describe
from flame.seeds import derive_seed, seeded
from flame.torch_compat import leaves

LOSS_TOKENS = 16
# fla runs other kernels on 64 tokens or fewer.
PACKED_TOKENS = 72
WEIGHT_SPREAD = 0.02
LARGE_VOCABULARY = 2**15
# A mask gives later tokens a gradient of exactly 0, and an FFT one of rounding errors.
LEAK = 1e-5
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_LIMIT_FIELD = re.compile(r"max_\w*(position|seq)\w*|n_positions|block_size|context_length")
# A limit is shrunk to this, so that a probe beyond it is still short.
PROBED_LIMIT = 64
# Some models keep a few positions for themselves.
MARGIN = 8
# From input_ids and position_ids to a vector for each token.
Forward = Callable[[Tensor, Tensor | None], Tensor]


def fill_for_probing(
    model: nn.Module, device: torch.device, dtype: torch.dtype, spread: float = WEIGHT_SPREAD
) -> None:
    """Give a model on meta frozen random weights, for the memory of its largest one.

    Small parameters get noise too, since a gate that starts shut would hide what is behind it.
    """
    generator = torch.Generator(device).manual_seed(0)
    parameters = list(model.parameters())
    stride = 64  # Keeps each weight aligned.
    # A large vocabulary's rows overlap, since its matrices would take gigabytes on each rank.
    tables = {
        part.weight
        for part in model.modules()
        if isinstance(part, nn.Embedding | nn.Linear) and len(part.weight) > LARGE_VOCABULARY
    }
    sizes = [stride * len(p) + p.shape[1] if p in tables else p.numel() for p in parameters]
    noise = torch.empty(max(sizes) + stride * len(parameters), dtype=dtype, device=device).normal_(
        std=spread, generator=generator
    )
    filled = {}
    for index, old in enumerate(parameters):
        value = noise[stride * index :][: sizes[index]]
        value = value.as_strided(old.shape, (stride, 1)) if old in tables else value.view(old.shape)
        if not old.is_meta:
            value = value + old.detach().to(device, dtype)
        filled[old] = nn.Parameter(value, requires_grad=False)
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, filled[old])
    model.to(device)


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Run with gradients on and a fixed seed, so that each rank and start gets the same verdict.

    The job's random numbers are left as they were.
    """
    with torch.enable_grad(), seeded(derive_seed(0, "probe"), device):
        yield


def sample_ids(model: PreTrainedModel, length: int) -> Tensor:
    """One row of varied token ids, the same each time."""
    ids = model.config.get_text_config().vocab_size
    return ((torch.arange(length, device=model.device) * 7 + 3) % ids)[None]


def own_forward(
    model: PreTrainedModel, packing: PackingInput, kernels: Kernels | None = None
) -> Forward:
    """The model's own forward as a function, which stops at the head if there is one."""

    def forward(ids: Tensor, positions: Tensor | None) -> Tensor:
        seen: list[Tensor] = []
        head = model.get_output_embeddings() or nn.Identity()
        with head.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            logits = call_model(model, packing, ids, positions, kernels=kernels).logits
        return seen[0] if len(seen) == 1 else logits

    return forward


def probe_packing(model: PreTrainedModel, seq_len: int) -> PackingInput:
    """The way to give the model packed documents that keeps them apart."""
    ways: dict[str, tuple[PackingInput, ...]] = {
        "fla": ("cu_seqlens",),
        "transformers": (stock_packing(model),),
    }
    faults = []
    for packing in ways.get(package_of(type(model)), (stock_packing(model), "cu_seqlens")):
        forward = own_forward(model, packing)
        if (fault := isolation_fault(model, forward, seq_len)) is None:
            return packing
        faults.append(f"given {packing}, {fault}")
    raise UserError(
        f"training.varlen cannot keep this {model.config.model_type} model's documents apart: "
        f"{'; '.join(faults)}. Switch it off, and the documents of a row see each other."
    )


def isolation_fault(model: PreTrainedModel, forward: Forward, seq_len: int) -> str | None:
    """Return why `forward` does not keep two packed documents apart, or None if it does.

    If it does, the second's gradient with respect to the first's embeddings is exactly zero, at any
    precision.
    """
    ids, positions, cut = _two_documents(model, seq_len)
    # As it will be run: fla's mom keeps documents apart only when it is not training.
    model.train()
    try:
        with own_randomness(ids.device):
            by_token = _gradient_by_token(model, lambda: forward(ids, positions)[:, cut:])
            by_token = by_token.reshape(ids.shape[1], -1)
            if by_token[:cut].any() or not by_token[cut:].any():
                return "a document depends on the one before it"
            # No gradient follows a path through ids or positions. In bfloat16, rounding can flip
            # a router's choice, which would look the same.
            if model.dtype == torch.float32:
                model.eval()  # Without dropout.
                if differs(forward(ids, positions)[:, cut:], forward(ids[:, cut:], None)):
                    return "a packed document's result differs from its result alone"
    except Exception as error:
        return f"it fails with {describe(error)}"
    return None


def check_causal(model: PreTrainedModel, seq_len: int) -> None:
    """Refuse a model that sees later tokens. It would learn to copy them."""
    ids, _, cut = _two_documents(model, seq_len)
    forward = own_forward(model, "position_ids")

    def first_results(ids: Tensor) -> Tensor:
        with own_randomness(ids.device):  # The same dropout each time.
            return forward(ids, None)[:, :cut]

    model.train()
    try:
        if first_results(ids).equal(first_results(torch.cat([ids[:, :cut], ids[:, :-cut]], 1))):
            return
        # Rounding alone can differ, as when experts get other numbers of tokens. A gradient tells.
        with own_randomness(ids.device):
            by_token = _gradient_by_token(model, lambda: first_results(ids))
            by_token = by_token.reshape(ids.shape[1], -1).float()
    except Exception:  # It is for the other probes or the first step to explain.
        return
    if by_token[cut:].norm() > LEAK * by_token[:cut].norm():
        raise not_causal(model.config)


def not_causal(config: PretrainedConfig) -> UserError:
    """The error for a model that is not causal, with the fields that would cure it."""
    text = config.get_text_config()
    switches = [
        f"{name} to {str(not value).lower()}"
        for name, value in text.to_dict().items()
        if (name in ("is_decoder", "is_causal", "causal") and value is False)
        or ("bidirectional" in name and value is True)
    ]
    cure = f"Set {' and '.join(switches)} in its config." if switches else "Choose a causal model."
    return UserError(
        f"This {config.model_type} model lets a token see later ones, so it would learn to copy "
        f"the next token and not to predict it. {cure}"
    )


def _gradient_by_token(model: PreTrainedModel, forward: Callable[[], Tensor]) -> Tensor:
    """Return the gradient, for each token's embedding, of a random sum of `forward()`."""
    embedded: list[Tensor] = []

    def start_graph(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # Some models scale it in place.

    with model.get_input_embeddings().register_forward_hook(start_graph):
        results = forward()
    return torch.autograd.grad(results, embedded[0], torch.randn_like(results))[0]


def check_shardable(model: PreTrainedModel, seq_len: int) -> None:
    """Refuse a model whose backward pass FSDP cannot follow.

    FSDP gathers a block's weights when the block is called, or its output gets a gradient. A
    reversible model, such as Reformer, does neither: its backward pass calls the blocks' layers.
    """
    ids, forward = sample_ids(model, min(seq_len, LOSS_TOKENS)), own_forward(model, "position_ids")
    with_gradients: dict[nn.Module, bool] = {}

    def note(module: nn.Module, args: Any) -> None:
        with_gradients[module] = with_gradients.get(module, False) or torch.is_grad_enabled()

    blocks = [model.get_submodule(name) for name in block_names(model)]
    with ExitStack() as hooks, own_randomness(ids.device), suppress(Exception):
        for part in {part for block in blocks for part in block.modules()}:
            hooks.enter_context(part.register_forward_pre_hook(note))
        _gradient_by_token(model.train(), lambda: forward(ids, None))
    for block in blocks:
        if with_gradients.get(block) is False and any(map(with_gradients.get, block.modules())):
            raise UserError(
                f"This {model.config.model_type} model has a backward pass of its own, which "
                "passes its blocks by, so FSDP cannot shard or cast it. Train it on one rank, "
                "with training.mixed_precision_param float32 and no CPU offload."
            )


def passes_more_than_hidden(model: PreTrainedModel, blocks: str) -> bool:
    """Whether a block of the list at `blocks` is given something learned beside its input."""
    given: list[Any] = []
    for block in model.get_submodule(blocks).children():
        block.register_forward_pre_hook(lambda _, *call: given.append(call), with_kwargs=True)
    with own_randomness(model.device):
        call_model(model.requires_grad_(), "position_ids", sample_ids(model, LOSS_TOKENS))
    return any(t.requires_grad for call in given for t in leaves(split_call(*call)[1], Tensor))


def check_fla_backward(model: PreTrainedModel, seq_len: int) -> None:
    """Refuse a Triton that miscompiles fla's gated kernels for this GPU.

    Releases 3.4 to 3.7.0 do so for Hopper, and fla says so only in the backward pass.
    """
    ids = sample_ids(model, min(seq_len, PACKED_TOKENS))
    forward = own_forward(model, "position_ids")
    try:
        with own_randomness(ids.device):
            _gradient_by_token(model.train(), lambda: forward(ids, None))
    except Exception as error:
        # Any other failure is for the probes or the first step to explain.
        if "Hopper" in str(error):
            raise UserError(
                f"This {model.config.model_type} model cannot train on this GPU with Triton "
                f"{version('triton')}, which gives fla's gated kernels wrong gradients. Install "
                "torch 2.12.1 or later, which brings a Triton without the fault."
            ) from error


def forward_fault(model: PreTrainedModel, other: Forward, seq_len: int) -> str | None:
    """Return why the forward `other` does not give the model's own hidden states, or None."""
    ids = sample_ids(model, min(seq_len, LOSS_TOKENS))
    model.eval()
    try:
        with own_randomness(ids.device):
            if differs(other(ids, None), own_forward(model, "position_ids")(ids, None)):
                return "the result differs from the model's own"
    except Exception as error:
        return f"it fails with {describe(error)}"
    return None


def attention_fault(
    model: PreTrainedModel, other: PreTrainedModel, seq_len: int, is_packed: bool
) -> str | None:
    """Return how `other`, the same model with flame's attention, differs from it, or None."""
    ids, positions, _ = _two_documents(model, seq_len)
    own = own_forward(model, stock_packing(model))
    others = own_forward(other, stock_packing(model), eager_kernels)
    if is_packed and (fault := isolation_fault(other, others, seq_len)):
        return fault
    model.eval()
    other.eval()
    given = (ids, positions if is_packed else None)
    try:
        return "the result differs from its own" if differs(others(*given), own(*given)) else None
    except Exception as error:
        return f"it fails with {describe(error)}"


def _two_documents(model: PreTrainedModel, seq_len: int) -> tuple[Tensor, Tensor, int]:
    """The ids and positions of two documents in one row, and where the second begins."""
    ids = sample_ids(model, min(seq_len, PACKED_TOKENS))
    places = torch.arange(ids.shape[1], device=ids.device)[None]
    cut = max(1, ids.shape[1] * 3 // 8)
    return ids, torch.where(places < cut, places, places - cut), cut


def differs(found: Tensor, expected: Tensor) -> bool:
    """Whether two results are further apart than rounding in their dtype explains."""
    error = (found.float() - expected.float()).norm() / expected.float().norm()
    return not error <= TOLERANCES.get(expected.dtype, 0.1)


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
    """How many positions the model holds, up to `seq_len`.

    It is tried on a CPU, since a GPU does not survive an index out of range.
    """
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
