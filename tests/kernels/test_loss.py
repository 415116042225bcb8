import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from flame.kernels import loss as losses
from flame.kernels.loss import FusedLoss, VocabularyShard
from tests.support.ranks import run_ranks

TOKENS, WIDTH, IDS = 300, 16, 101


def inputs(spread=1.0, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(3, TOKENS // 3, WIDTH, generator=generator) * spread
    weight = torch.randn(IDS, WIDTH, generator=generator)
    labels = torch.randint(IDS, (3, TOKENS // 3), generator=generator)
    labels[:, ::7] = -100
    return hidden.to(device, dtype), weight.to(device, dtype), labels.to(device)


def with_gradients(function, hidden, weight, *rest):
    hidden, weight = (tensor.detach().requires_grad_() for tensor in (hidden, weight))
    loss = function(hidden, weight, *rest)
    (loss / 3).backward()
    return loss.detach(), hidden.grad, weight.grad


def plain(hidden, weight, labels):
    logits = F.linear(hidden.double(), weight.double())
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def assert_near(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert (one.double() - other.double()).norm() <= tolerance * other.double().norm()


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(losses, "CHUNK_LOGITS", {"cpu": 1, "cuda": 1})


@pytest.mark.parametrize("compiler", [None, lambda function: function], ids=["eager", "compilable"])
@pytest.mark.parametrize("spread", [1.0, 30.0], ids=["mild", "probabilities underflow"])
def test_equals_cross_entropy(compiler, spread):
    found = with_gradients(FusedLoss(compiler), *inputs(spread))
    assert_near(found, with_gradients(plain, *inputs(spread)), 1e-5)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_is_within_its_rounding(device):
    given = inputs(0.3, torch.bfloat16, device)
    found = with_gradients(FusedLoss(torch.compile if device == "cuda" else None), *given)
    assert [tensor.dtype for tensor in found] == [torch.float32, torch.bfloat16, torch.bfloat16]
    assert_near(found, with_gradients(plain, *given), 2**-7)


def test_no_labels_give_no_loss_and_no_gradient():
    hidden, weight, labels = inputs()
    found = with_gradients(FusedLoss(), hidden, weight, torch.full_like(labels, -100))
    assert not any(tensor.any() for tensor in found)


def test_never_holds_the_whole_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes():
        with_gradients(FusedLoss(), *inputs())
    assert max(sizes) == losses.FEWEST_CHUNK_TOKENS * IDS


def on_own_shard():
    # A budget at which the last, smaller shard would cut longer chunks if it went by its own size.
    losses.CHUNK_LOGITS = {"cpu": 192 * 33, "cuda": 1}
    hidden, weight, labels = inputs()
    shard = VocabularyShard(34 * dist.get_rank(), dist.group.WORLD)
    return with_gradients(FusedLoss(), hidden, weight.chunk(3)[dist.get_rank()], labels, shard)


def test_uneven_vocabulary_shards_add_up():
    loss, by_hidden, by_weight = zip(*run_ranks(3, on_own_shard), strict=True)
    found = sum(loss), sum(by_hidden), torch.cat(by_weight)
    assert_near(found, with_gradients(plain, *inputs()), 1e-5)
