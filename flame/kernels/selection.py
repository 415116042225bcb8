"""Choosing the kernels of a run, and checking each against its reference before it is trusted."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from flame.errors import FlameError, UserError
from flame.kernels.attention import Kernel, Visibility, prepare_attention
from flame.kernels.distillation import DistilledLoss, Targets
from flame.kernels.loss import FEWEST_CHUNK_TOKENS, IGNORED_LABEL, FusedLoss, plain_loss
from flame.plugins import describe
from flame.torch_compat import tune_flex_attention

logger = logging.getLogger(__name__)

# Far above rounding, and far below the error of a wrong mask or a lost term.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
SAMPLE_TOKENS, SAMPLE_IDS = 160, 48
LONGEST_EAGER_ROW = 4096

Compiler = Callable[[Callable], Callable]
Loss = TypeVar("Loss", bound=FusedLoss)


def select_attention(
    asked: str,
    windows: Collection[int | None],
    length: int,
    *,
    is_masked: bool,
    has_dropout: bool,
    splits_queries: bool = False,
    bends_scores: bool = False,
    head_dim: int,
    dtype: torch.dtype,
    device: torch.device,
) -> dict[int | None, Kernel]:
    """Choose and check an attention kernel for each of `windows`, and return them by window.

    `is_masked`: rows are packed, or their queries are split.
    `bends_scores`: attention has a soft cap or sinks.
    """
    chosen = {
        window: choose_attention(
            asked,
            is_masked or bends_scores or (window or length) < length,
            has_dropout,
            device.type,
        )
        for window in windows
    }
    if bends_scores and "varlen" in chosen.values():
        raise UserError("model.attention flash has no soft cap and no sinks. Use auto.")
    if splits_queries and "varlen" in chosen.values():
        raise UserError(
            "model.attention flash takes whole documents, and all-gather context parallelism "
            "splits them. Use auto, or Ulysses."
        )
    if asked == "flex-tuned":
        tune_flex_attention()
    for kernel in sorted(set(chosen.values()) - {"eager"}):
        fault = _fault(partial(_attention_results, kernel, head_dim, bends_scores, device), dtype)
        if fault and asked != "auto":
            raise UserError(f"model.attention {asked} fails its check here: {fault}. Use auto.")
        if fault and length > LONGEST_EAGER_ROW:
            raise UserError(
                f"The {kernel} attention kernel fails its check here: {fault}. Rows of {length} "
                "tokens are too long to fall back on a length-by-length mask."
            )
        if fault:
            logger.warning(
                "The %s attention kernel fails its check: %s. Using eager.", kernel, fault
            )
            chosen = {w: "eager" if other == kernel else other for w, other in chosen.items()}
    return chosen


def choose_attention(asked: str, needs_mask: bool, has_dropout: bool, device_type: str) -> Kernel:
    """The kernel that `asked`, a value of model.attention, means for one window."""
    if asked == "eager":
        return "eager"
    unmasked: dict[str, Kernel] = {
        "auto": "sdpa",
        "sdpa": "sdpa",
        "flash": "flash",
        "cudnn": "cudnn",
    }
    if not needs_mask and asked in unmasked:
        return unmasked[asked]
    if has_dropout:
        raise UserError(
            "The fast kernels for packed documents, windows and context parallelism have no "
            "attention dropout. Set model.overrides.attention_dropout to 0, or "
            "model.attention to eager."
        )
    if device_type == "cpu" and asked in ("auto", "sdpa", "flash"):
        return "by-document"
    if asked == "flash":
        return "varlen"
    if asked not in ("auto", "flex", "flex-tuned"):
        raise UserError(
            f"model.attention {asked} would need a length-by-length mask for packed documents, "
            "windows or context parallelism. Use auto."
        )
    return "flex"


def select_loss(
    compiler: Compiler | None,
    dtype: torch.dtype,
    device: torch.device,
    **options: float | None,
) -> FusedLoss:
    """The fused loss, checked on this device, and compiled if that works too.

    `options` are those of FusedLoss.
    """
    make: Callable[..., FusedLoss] = partial(FusedLoss, **options)  # type: ignore[arg-type]
    sample = partial(make, chunk_logits=1)
    return make(_sound_compiler("loss", compiler, sample, _loss_results, dtype, device))


def select_distilled_loss(
    plain: FusedLoss,
    weight: float,
    temperature: float,
    ids: int,
    dtype: torch.dtype,
    device: torch.device,
) -> DistilledLoss:
    """`plain` with a teacher's divergence, checked on this device, and compiled if that works."""

    def make(compiler: Compiler | None) -> DistilledLoss:
        own = FusedLoss(compiler, plain.z_loss, plain.scale, plain.softcap)
        return DistilledLoss(own, weight, temperature, ids)

    sound = _sound_compiler("divergence", plain.compiler, make, _distilled_results, dtype, device)
    return make(sound)


def _sound_compiler(
    name: str,
    compiler: Compiler | None,
    make: Callable[[Compiler | None], Loss],
    results: Callable[[Loss, torch.device, torch.dtype | None], Sequence[Tensor]],
    dtype: torch.dtype,
    device: torch.device,
) -> Compiler | None:
    """Return `compiler` if the loss that `make` builds with it is right, and else None.

    A loss that is wrong without a compiler too ends the run.
    """
    if compiler is not None:
        if not (fault := _fault(partial(results, make(compiler), device), dtype)):
            return compiler
        logger.warning("The compiled %s fails its check: %s. Using it uncompiled.", name, fault)
    if fault := _fault(partial(results, make(None), device), dtype):
        raise FlameError(f"The {name} computes wrongly on {device}: {fault}. Check the device.")
    return None


def _fault(
    results: Callable[[torch.dtype | None], Sequence[Tensor]], dtype: torch.dtype
) -> str | None:
    """Compare a kernel with its reference, and return what is wrong, or None if nothing is.

    `results(dtype)` runs the kernel, and `results(None)` the reference in float32.
    """
    if type(torch.empty(0)) is not Tensor:
        return None  # A trace with fake tensors has no values to check.
    try:
        with torch.enable_grad():
            found, exact = results(dtype), results(None)
    except Exception as error:  # A kernel that cannot be built may raise anything.
        return describe(error)
    return mismatch(exact, found, TOLERANCES[dtype])


def mismatch(expected: Sequence[Tensor], found: Sequence[Tensor], tolerance: float) -> str | None:
    """How far a kernel's results are off, in words, or None if they are within `tolerance`."""
    pairs = ((a.float(), b.float()) for a, b in zip(expected, found, strict=True))
    worst = torch.stack([(own - exact).norm() / exact.norm() for exact, own in pairs]).max().item()
    return None if worst <= tolerance else f"it is off by {worst:.1%}"


def _samples(
    shapes: Sequence[tuple[int, ...]], dtype: torch.dtype | None, device: torch.device
) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    # Rounded alike for every dtype, so that the kernel and its reference get the same numbers.
    values = [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]
    return [value.to(device, dtype or torch.float32).requires_grad_() for value in values]


def _attention_results(
    kernel: Kernel,
    head_dim: int,
    bends_scores: bool,
    device: torch.device,
    dtype: torch.dtype | None,
) -> list[Tensor]:
    places = torch.arange(SAMPLE_TOKENS, device=device)
    visible = Visibility(places[None] * 0, places, SAMPLE_TOKENS, None)
    if kernel in ("by-document", "flex", "varlen"):
        bounds = torch.tensor([0, 30, SAMPLE_TOKENS], dtype=torch.int32, device=device)
        visible = Visibility((places[None] >= 30) * 30, places, SAMPLE_TOKENS, 100, bounds)
    inputs = _samples([(1, heads, SAMPLE_TOKENS, head_dim) for heads in (4, 2, 2)], dtype, device)
    attend = prepare_attention(kernel if dtype else "eager", visible)
    bends = {"softcap": 2.0, "sinks": _samples([(4,)], dtype, device)[0]} if bends_scores else {}
    output = attend(*inputs, scale=head_dim**-0.5, dropout=0.0, **bends)
    return [output, *torch.autograd.grad(output.float().square().sum(), inputs)]


def _loss_inputs(
    fused: FusedLoss, device: torch.device, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    tokens = 2 * FEWEST_CHUNK_TOKENS  # The second chunk's gradient has to be added to the first's.
    hidden, weight = _samples([(tokens, 16), (SAMPLE_IDS, 16)], dtype, device)
    labels = torch.arange(tokens, device=device) % SAMPLE_IDS
    labels[::5] = IGNORED_LABEL
    return hidden / (4 * fused.scale), weight, labels


def _plain_logits(fused: FusedLoss, hidden: Tensor, weight: Tensor) -> Tensor:
    logits = hidden @ weight.T * fused.scale
    return (logits / fused.softcap).tanh() * fused.softcap if fused.softcap else logits


def _loss_results(
    fused: FusedLoss, device: torch.device, dtype: torch.dtype | None
) -> list[Tensor]:
    hidden, weight, labels = _loss_inputs(fused, device, dtype)
    if dtype:
        loss = fused(hidden, weight, labels)
    else:
        loss = plain_loss(_plain_logits(fused, hidden, weight), labels, fused.z_loss)
    return [loss, *torch.autograd.grad(loss, (hidden, weight))]


def _distilled_results(
    fused: DistilledLoss, device: torch.device, dtype: torch.dtype | None
) -> list[Tensor]:
    hidden, weight, labels = _loss_inputs(fused, device, dtype)
    (teacher,) = _samples([(len(labels), min(fused.ids, SAMPLE_IDS))], None, device)
    # Otherwise a high temperature would leave a divergence that is mostly rounding.
    teacher = (teacher.detach() * fused.temperature).bfloat16().to(hidden.dtype)
    if dtype:
        fused.targets = Targets(teacher, None, None)
        loss, divergence = fused(hidden, weight, labels), fused.divergence
    else:
        logits, share, heat = _plain_logits(fused, hidden, weight), fused.weight, fused.temperature
        log_p, log_q = ((each / heat).log_softmax(1) for each in (teacher, logits))
        by_id = F.kl_div(log_q[:, : fused.ids], log_p, reduction="none", log_target=True)
        divergence = (by_id.sum(1) * (labels != IGNORED_LABEL)).sum()
        loss = plain_loss(logits, labels, fused.z_loss)
        loss = loss + share * (heat**2 * divergence - plain_loss(logits, labels))
    return [divergence, *torch.autograd.grad(loss, (hidden, weight))]
