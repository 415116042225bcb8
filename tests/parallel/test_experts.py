"""Mixtures of experts against a stock model, whose balancing is written out here."""

from contextlib import closing

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from flame.checkpoint.folder import step_path
from flame.checkpoint.manifest import read_state
from flame.config.loading import load_config
from flame.dtensors import gather
from flame.engine.preflight import preflight
from flame.errors import UserError
from flame.tasks.text.model import CausalLM
from tests.models.architectures import MIXTURES, STOCK
from tests.models.checks import assert_export_equals
from tests.parallel.test_layouts import COMPILED, FULL_RECOMPUTE, PACKED, PER_OP, TRACED, mesh, rows
from tests.support.jobs import (
    TINY,
    _run_rank,
    assert_same_curve,
    curve,
    exported_weights,
    make_trainer,
    read_metrics,
    run_tiny,
    tiny_job,
    trace_job,
)
from tests.support.marks import in_ci, tiers
from tests.support.ranks import run_ranks
from tests.support.reference import (
    assert_gradients_match,
    assert_same_training,
    documents_of_steps,
    stock_loss,
    stock_model,
    stock_trace,
    stock_training,
)

EP = "parallelism__expert_parallel_degree"
# Strong enough to show in the losses of a few steps.
AUX, RATE, Z = 0.5, 0.02, 0.01


def balanced(name):
    strength = (
        {"moe__bias_update_rate": RATE} if name == "deepseek_v3" else {"moe__aux_loss_coef": AUX}
    )
    return strength | {"moe__z_loss": Z}


def balanced_losses(model, argv, loads, steps=documents_of_steps):
    """Each step's, for `stock_training`. The busiest expert's load is added to `loads`."""
    routers = [part for part in model.modules() if "Router" in type(part).__name__]
    outputs, shares = {}, {}
    for router in routers:
        router.register_forward_hook(lambda part, _, output: outputs.update({part: output}))
    for documents in steps(argv, load_config(argv).training.steps):
        loss, extra, counts = stock_loss(model, documents), 0, {}
        is_real = pad_sequence([ids >= 0 for ids in documents], batch_first=True).flatten()
        for router in routers:
            logits, _, chosen = (values[is_real] for values in outputs[router])
            counts[router] = chosen.flatten().bincount(minlength=logits.shape[1]).double()
            extra += Z * logits.logsumexp(-1).square().mean()
            if router in shares and not hasattr(router, "e_score_correction_bias"):
                extra += AUX * logits.shape[1] * (shares[router] * logits.softmax(-1).mean(0)).sum()
            shares[router] = counts[router].float() / len(logits)
        loads.append(max((each.max() / each.mean()).item() for each in counts.values()))
        yield loss + (extra - extra.detach()) / len(routers)
        for router, each in counts.items():
            if hasattr(router, "e_score_correction_bias"):
                router.e_score_correction_bias += RATE * (each.mean() - each).sign().float()


def experts(degree, **axes):
    return mesh(**axes) | {EP: degree}


LAYOUTS = tiers(
    quick={
        "alone": ("qwen3_moe", mesh() | rows(4)),
        "2": ("deepseek_v3", experts(2, shard=2) | PACKED | rows(2)),
    },
    slow={
        "4": ("gpt_oss", experts(4, shard=4) | PACKED),
        "2 of 4, recomputed": ("mixtral", experts(2, shard=4) | rows(1) | FULL_RECOMPUTE),
        "tensor, compiled": ("olmoe", experts(2, tensor=2) | PACKED | TRACED),
        "all on 16": ("deepseek_v3", experts(2, shard=2, context=2, tensor=2, pipeline=2) | PACKED),
    },
    exhaustive={
        **{f"{n} {d}": (n, experts(d, shard=d) | PACKED) for n in MIXTURES for d in (2, 4)},
        "replicate": ("qwen3_moe", experts(2, replicate=2, shard=2) | rows(1)),
        "context": ("qwen3_moe", experts(2, context=2) | PACKED),
        "ulysses with sinks": ("gpt_oss", experts(2, context=2, method="ulysses") | PACKED),
        "tensor": ("qwen3_moe", experts(2, shard=2, tensor=2)),
        "tensor alone": ("qwen3_moe", mesh(tensor=2) | PACKED),
        "pipeline": ("qwen3_moe", experts(2, shard=2, pipeline=2) | rows(2)),
        "more ranks than experts": ("mixtral", experts(2, shard=4, context=2)),
        "per-op": ("qwen3_moe", experts(2, shard=2) | PER_OP | TRACED),
        "inductor": ("qwen3_moe", experts(2, shard=2) | COMPILED | FULL_RECOMPUTE),
        # With the default seed, step 7 has a near tie between experts, which rounding decides.
        "inductor, alone": (
            "deepseek_v3",
            mesh() | COMPILED | FULL_RECOMPUTE | {"training__seed": 1},
        ),
    },
)


@pytest.mark.parametrize(("name", "settings"), LAYOUTS)
def test_trains_as_one_balanced_stock_process_does(tmp_path, name, settings):
    settings = dict(settings)
    ranks = settings.pop("ranks")
    argv = tiny_job(tmp_path, MIXTURES[name], **balanced(name), **settings)
    found = trace_job(argv, ranks)
    model = stock_model(MIXTURES[name], found.weights)
    assert_same_training(found, stock_training(model, argv, balanced_losses(model, argv, [])))


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(MIXTURES, "qwen3_moe"))
def test_without_balancing_it_is_the_stock_model(tmp_path, name):
    argv = tiny_job(tmp_path, MIXTURES[name], moe__balance="none", **{EP: 2})
    found = trace_job(argv, 2)
    assert_same_training(found, stock_trace(stock_model(MIXTURES[name], found.weights), argv))


def _second_step(argv, prefers=None):
    trainer = make_trainer(argv)
    for name, tensor in trainer.model.tensors().items():
        if prefers and name.endswith("e_score_correction_bias"):
            tensor[prefers] = 9
    weights = {name: gather(tensor).clone() for name, tensor in trainer.model.tensors().items()}
    with closing(trainer.dataloader):
        scalars = [{n: v.item() for n, v in report.scalars.items()} for report in trainer.steps(2)]
    return weights, {n: gather(p.grad) for n, p in trainer.model.parameters.items()}, scalars


@pytest.mark.parametrize(
    ("name", "prefers"), [("qwen3_moe", None), ("deepseek_v3", [0, 1])], ids=["global", "starved"]
)
def test_the_second_steps_gradients_have_the_first_steps_counts(tmp_path, name, prefers):
    """Starved, all tokens go to two experts of rank 0, and rank 1 gets none."""
    still = {"optimizer__lr": 0, "training__max_norm": 0, "training__steps": 2}
    argv = tiny_job(tmp_path, MIXTURES[name], **balanced(name), **still, **rows(3), **{EP: 2})
    weights, gradients, scalars = run_ranks(2, _second_step, argv, prefers, init_group=False)[0]
    model, loads = stock_model(MIXTURES[name], weights), []
    *_, second = balanced_losses(model, argv, loads)
    second.backward()
    assert_gradients_match(gradients, {n: p.grad for n, p in model.named_parameters()})
    assert [step["expert_load"] for step in scalars] == pytest.approx(loads)
    assert scalars[1]["idle_experts"] == (0.75 if prefers else 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "optimizer"),
    [("qwen3_moe", "Muon"), pytest.param("deepseek_v3", "AdamW", marks=pytest.mark.exhaustive)],
)
def test_a_run_goes_on_at_any_expert_degree(tmp_path, name, optimizer):
    def run(folder, degree, stop=None):
        settings = {"optimizer__name": optimizer, "training__stop_at_step": stop, EP: degree}
        argv = tiny_job(
            tmp_path / folder, MIXTURES[name], training__steps=6, **balanced(name), **settings
        )
        assert run_tiny(argv, degree) == 0
        return tmp_path / folder / "run"

    unbroken = run("unbroken", 2)
    run("same", 2, 2)
    assert curve(run("same", 2)) == curve(unbroken)
    expected, found = exported_weights(unbroken), exported_weights(tmp_path / "same/run")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    run("moved", 2, 2), run("moved", 4, 4)
    assert_same_curve(run("moved", 1), unbroken)
    loads = (
        [line["expert_load"] for line in read_metrics(r)]
        for r in (unbroken, tmp_path / "moved/run")
    )
    assert next(loads) == next(loads)


@pytest.mark.slow
def test_the_export_is_the_stock_model_with_its_bias(tmp_path):
    fields, settings = MIXTURES["deepseek_v3"], balanced("deepseek_v3") | {"training__steps": 3}
    argv = tiny_job(tmp_path, fields, **settings)
    model = stock_model(fields, trace_job(argv).weights)
    stock_training(model, argv, balanced_losses(model, argv, []))
    assert run_tiny(tiny_job(tmp_path, fields, **settings, **{EP: 2}), 2) == 0
    assert_export_equals(tmp_path / "run", model, atol=1e-4)
    bias = "model.layers.1.mlp.gate.e_score_correction_bias"
    assert exported_weights(tmp_path / "run")[bias].equal(model.state_dict()[bias])
    assert model.state_dict()[bias].any()


def _as_released(argv):
    """With no record of the balancing, and with AdamW for the experts."""
    from flame.optim import muon

    CausalLM.state = lambda task: {}
    muon.is_expert = lambda *_: False
    return _run_rank(argv, 10**9)


def test_a_run_that_began_with_the_models_own_router_loss_keeps_it(tmp_path):
    def job(folder, **settings):
        own = {"training__steps": 4, "optimizer__name": "Muon"}
        return tiny_job(tmp_path / folder, STOCK["mixtral"], **own, **settings)

    for folder, stop in (("unbroken", None), ("resumed", 2)):
        argv = job(folder, moe__balance="microbatch", training__stop_at_step=stop)
        run_ranks(1, _as_released, argv, init_group=False)
    run_tiny(job("resumed", training__stop_at_step=3))
    assert run_tiny(job("resumed")) == 0
    assert curve(tmp_path / "resumed/run") == curve(tmp_path / "unbroken/run")
    state = read_state(step_path(tmp_path / "resumed/run/checkpoint", 4))
    assert state["task"]["balance"] == "microbatch"


@pytest.mark.parametrize(
    ("fields", "ranks", "degree", "named"),
    [
        (MIXTURES["mixtral"], 3, 3, "does not divide the model's 4 experts. Use 2 or 4"),
        (MIXTURES["mixtral"], 6, 4, "does not divide the 6 ranks .* Use 3 or 6"),
        (TINY, 2, 2, "no experts to share out. Set it to 1"),
        (STOCK["gemma2"], 2, 2, "no experts to share out. Set it to 1"),
    ],
)
def test_a_degree_that_does_not_fit_is_refused_before_launch(
    tmp_path, fields, ranks, degree, named
):
    with pytest.raises(UserError, match=named):
        preflight(load_config(tiny_job(tmp_path, fields, **{EP: degree})), ranks)


@pytest.mark.parametrize(
    ("settings", "ranks", "named"),
    [
        ({"moe__balance": "bias"}, 1, "takes only global or microbatch or none"),
        (
            {"moe__balance": "microbatch", "parallelism__context_parallel_degree": 2},
            2,
            "needs whole rows",
        ),
    ],
)
def test_balancing_that_the_job_cannot_have_is_refused(tmp_path, settings, ranks, named):
    assert named in str(run_tiny(tiny_job(tmp_path, STOCK["mixtral"], **settings), ranks))
