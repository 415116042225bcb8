import pytest
import torch

from flame.config.schema import OptimizerConfig
from flame.optim.adam import Adam
from flame.optim.groups import parameter_groups

SHAPES = {"proj.weight": (5, 7), "proj.bias": (5,), "q_norm.weight": (2, 3), "empty.weight": (0, 7)}
implementations = pytest.mark.parametrize("implementation", ["fused", "foreach", "for-loop"])


def adam_of(weights, **keys):
    return Adam(parameter_groups(weights, config := OptimizerConfig(**keys)), config)


def parameters():
    generator = torch.Generator().manual_seed(0)
    return {n: torch.randn(s, generator=generator).requires_grad_() for n, s in SHAPES.items()}


@implementations
@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_equals_torch_with_no_decay_on_norms_and_biases(name, implementation):
    ours, theirs = parameters(), parameters()
    optimizer = adam_of(ours, name=name, implementation=implementation, eps=0.1)
    groups = [
        {"params": [p], "weight_decay": 0.1 * (n == "proj.weight")} for n, p in theirs.items()
    ]
    reference = getattr(torch.optim, name)(groups, lr=0.1, betas=(0.9, 0.95), eps=0.1)
    for _ in range(3):
        for key in SHAPES:
            ours[key].grad = ours[key].detach().cos()
            theirs[key].grad = theirs[key].detach().cos() / 4
        optimizer.step(0.1, torch.tensor(4.0), torch.tensor(False))
        reference.step()
    torch.testing.assert_close(ours, theirs)


@implementations
def test_a_skipped_step_touches_nothing(implementation):
    weights = parameters()
    optimizer = adam_of(weights, implementation=implementation)
    for weight in weights.values():
        weight.grad = torch.full_like(weight, torch.nan)
    optimizer.step(0.1, torch.tensor(torch.nan), torch.tensor(True))
    torch.testing.assert_close(weights, parameters(), rtol=0, atol=0)
    assert not any(tensor.any() for tensor in optimizer.tensors().values())
