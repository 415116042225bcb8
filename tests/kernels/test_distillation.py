from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from flame.kernels.distillation import DistilledLoss, Targets
from flame.kernels.loss import FusedLoss
from tests.kernels.test_loss import (  # noqa: F401
    IDS,
    TOKENS,
    assert_near,
    inputs,
    plain,
    small_chunks,
    with_gradients,
)
from tests.support.marks import exhaustive

KNOWN, TEACHER_CAP = IDS - 5, 6.0
GENERATOR = torch.Generator().manual_seed(1)
TEACHER = (
    torch.randn(TOKENS, 24, generator=GENERATOR),
    torch.randn(IDS + 9, 24, generator=GENERATOR),
)


def distilled(weight, temperature, dtype=torch.float32, **options):
    loss = DistilledLoss(FusedLoss(**options), weight, temperature, KNOWN)
    loss.targets = Targets(*(tensor.to(dtype) for tensor in TEACHER), TEACHER_CAP)
    return loss


def expected(weight, temperature, dtype=torch.float32, z_loss=0.0, scale=1.0, softcap=None):
    """The cross-entropy and the gradients, and the divergence."""
    found = []

    def loss(hidden, head, labels):
        logits = F.linear(hidden.double(), head.double())[labels >= 0] * scale
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        taught = F.linear(*(t.to(dtype).double() for t in TEACHER))[labels.flatten() >= 0, :KNOWN]
        p = (TEACHER_CAP * (taught / TEACHER_CAP).tanh() / temperature).softmax(1)
        found.append(F.kl_div((logits / temperature).log_softmax(1)[:, :KNOWN], p, reduction="sum"))
        change = weight * (
            temperature**2 * found[0] - plain(hidden, head, labels, 0, scale, softcap)
        )
        return plain(hidden, head, labels, z_loss, scale, softcap) + change - change.detach()

    return *with_gradients(loss, *inputs(dtype=dtype)), found[0].detach()


@pytest.mark.parametrize("options", [{}, {"z_loss": 0.01, "scale": 0.5, "softcap": 5.0}], ids=str)
@pytest.mark.parametrize(
    ("weight", "temperature"), [(0.5, 1.0), (0.3, 2.0), (1.0, 0.5), (0.0, 1.0)]
)
def test_equals_kl_div(monkeypatch, weight, temperature, options):
    monkeypatch.setattr("flame.kernels.distillation.PIECE_LOGITS", {"cpu": 50 * IDS, "cuda": 1})
    loss = distilled(weight, temperature, **options)
    found = *with_gradients(loss, *inputs()), loss.divergence
    assert_near(found, expected(weight, temperature, **options), 1e-5)
    # The targets serve one call.
    assert_near(with_gradients(loss, *inputs()), expected(0, 1, **options)[:3], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "temperature", "dtype", "tolerance"),
    [("aot_eager", 2.0, torch.bfloat16, 3e-2), exhaustive("inductor", 1.0, torch.float32, 1e-5)],
)
def test_the_form_for_gpus_compiles_whole(backend, temperature, dtype, tolerance):
    compiler = partial(torch.compile, backend=backend, fullgraph=True)
    loss = distilled(0.5, temperature, dtype, compiler=compiler)
    found = *with_gradients(loss, *inputs(dtype=dtype)), loss.divergence
    assert_near(found, expected(0.5, temperature, dtype), tolerance)


def test_neither_models_whole_logits_are_made():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        with_gradients(distilled(0.5, 2.0), *inputs())
    assert max(sizes) == 128 * 128 < TOKENS * KNOWN  # A chunk, of an aligned head.
