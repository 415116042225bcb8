import pytest
import torch

from flame.config.schema import OptimizerConfig
from flame.optim import muon
from flame.optim.groups import parameter_groups
from flame.optim.muon import Muon
from tests.support.jobs import assert_same_curve, make_trainer, run_tiny, tiny_job
from tests.support.ranks import run_ranks

SHAPES = {"wide.weight": (24, 40), "tall.weight": (40, 16), "head.weight": (8, 8)}
MATRICES = ["wide.weight", "tall.weight"]
MUON = {"optimizer__name": "Muon", "optimizer__lr": 5e-3, "training__steps": 6}


def parameters():
    generator = torch.Generator().manual_seed(0)
    return {n: torch.randn(s, generator=generator).requires_grad_() for n, s in SHAPES.items()}


def optimizer_of(weights, dtype):
    config = OptimizerConfig(name="Muon")
    muon = Muon(parameter_groups(weights, config, MATRICES), config)
    muon.connect(lambda: None, torch.device("cpu"), dtype)
    return muon


def test_equals_the_muon_and_adamw_of_torch():
    ours, theirs = parameters(), parameters()
    optimizer = optimizer_of(ours, torch.float32)
    references = [
        torch.optim.Muon([theirs[name] for name in MATRICES], 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([theirs["head.weight"]], 0.1, (0.9, 0.95), weight_decay=0.1),
    ]
    for step in range(4):
        for name, weight in parameters().items():
            ours[name].grad = (weight.detach() * (step + 1) ** 2).sin()
            theirs[name].grad = ours[name].grad / (step + 1)
        optimizer.step(0.1, torch.tensor(step + 1.0), torch.tensor(False))
        for reference in references:
            reference.step()
    for name, start in parameters().items():
        # torch iterates in bfloat16.
        assert (ours[name] - theirs[name]).norm() < 0.02 * (theirs[name] - start).norm()


def test_each_expert_is_updated_as_torch_updates_a_matrix():
    name, start = "layer.experts.up_proj", torch.randn(3, 24, 40)
    gradient = torch.randn_like(start) * torch.tensor([1e-3, 1, 1e3])[:, None, None]
    ours, theirs = start.clone().requires_grad_(), [m.clone().requires_grad_() for m in start]
    for weight, own in zip([ours, *theirs], [gradient, *gradient], strict=True):
        weight.grad = own.clone()
    config = OptimizerConfig(name="Muon")
    muon = Muon(parameter_groups({name: ours}, config), config)
    muon.connect(lambda: None, torch.device("cpu"), torch.float32)
    muon.step(0.1, None, torch.tensor(False))
    torch.optim.Muon(theirs, 0.1, adjust_lr_fn="match_rms_adamw").step()
    for found, expected, before in zip(ours, theirs, start, strict=True):
        assert (found - expected).norm() < 0.02 * (expected - before).norm()


def test_a_skipped_step_touches_nothing():
    weights = parameters()
    optimizer = optimizer_of(weights, torch.bfloat16)

    def step(value):
        for weight in weights.values():
            weight.grad = weight.detach() * value
        optimizer.step(0.1, torch.tensor(value), torch.tensor(value).isnan())
        return {name: tensor.clone() for name, tensor in (weights | optimizer.tensors()).items()}

    torch.testing.assert_close(step(1.0), step(torch.nan), rtol=0, atol=0)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert run_tiny(tiny_job(folder, "qwen3-tied", **MUON)) == 0
    return folder / "run"


@pytest.mark.parametrize(
    "layouts",
    [
        [(3, {})],
        pytest.param(
            [
                (6, {"tensor_parallel_degree": 2}),
                (4, {"data_parallel_replicate_degree": 2, "context_parallel_degree": 2}),
                (4, {"tensor_parallel_degree": 2, "pipeline_parallel_degree": 2}),
            ],
            marks=pytest.mark.slow,
        ),
    ],
    ids=["3 shards", "through every axis"],
)
def test_gives_one_curve_on_any_layout_and_across_resumes(tmp_path, alone, layouts):
    for index, (ranks, degrees) in enumerate(layouts, 1):
        settings = {f"parallelism__{key}": degree for key, degree in degrees.items()}
        settings["training__stop_at_step"] = 6 * index // len(layouts)
        assert run_tiny(tiny_job(tmp_path, "qwen3-tied", **MUON, **settings), ranks) == 0
    assert_same_curve(tmp_path / "run", alone)


def orthogonalised_in_one_step(argv):
    shapes, orthogonalise = [], muon.orthogonalise
    muon.orthogonalise = lambda matrix: shapes.append(matrix.shape) or orthogonalise(matrix)
    trainer = make_trainer(argv)
    list(trainer.steps(1))
    trainer.dataloader.close()
    return shapes


def test_each_hidden_matrix_is_orthogonalised_once(tmp_path):
    argv = tiny_job(tmp_path, parallelism__data_parallel_replicate_degree=2, **MUON)
    by_rank = run_ranks(2, orthogonalised_in_one_step, argv, init_group=False)
    block = [(64, 64), (32, 64), (32, 64), (64, 64), (96, 64), (96, 64), (64, 96)]
    assert [sorted(shapes) for shapes in by_rank] == [sorted(block * 2)] * 2
