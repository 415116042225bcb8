"""optimizer.options: a plug-in gets its own settings, and one that nothing reads is refused."""

import pytest
import torch

from flame import api
from flame.config.loading import load_config
from flame.config.schema import OptimizerConfig
from flame.config.stages import stage_configs
from flame.config.writing import to_toml
from flame.engine.plan import plan_run
from flame.errors import UserError
from flame.optim.optimizer import build_optimizer
from flame.plugins import OPTIMIZERS
from tests.support.jobs import tiny_job

READERS = {
    "index": lambda options: {"momentum": options["momentum"]},
    "get": lambda options: {"momentum": options.get("momentum", 0)},
    "all": lambda options: options,
}


@pytest.fixture
def plug_in(monkeypatch):
    OPTIMIZERS.names()
    monkeypatch.setattr(OPTIMIZERS, "_entries", dict(OPTIMIZERS._entries))

    def register(read):
        api.optimizer("SGD")(lambda groups, config: torch.optim.SGD(groups, **read(config.options)))

    return register


def built(weight, **options):
    group = {"params": [weight], "param_names": ["w"], "lr": 1, "lr_scale": 1, "weight_decay": 0}
    return build_optimizer([group], OptimizerConfig(name="SGD", options=options))


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_an_option_reaches_the_update(plug_in, read):
    plug_in(read)
    weight = torch.zeros(2, requires_grad=True)
    optimizer = built(weight, momentum=0.5)
    for _ in range(2):
        weight.grad = torch.ones(2)
        optimizer.step(1.0, None, torch.tensor(False))
    assert weight.tolist() == [-2.5, -2.5]


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        ("get", "does not use optimizer.options.momentun. .* reads: momentum"),
        ("index", "momentun.*KeyError: 'momentum'"),
        ("all", "unexpected keyword argument 'momentun'"),
    ],
)
def test_a_misspelt_option_is_refused(plug_in, reader, message):
    plug_in(READERS[reader])
    with pytest.raises(UserError, match=message):
        built(torch.zeros(2, requires_grad=True), momentun=0.5)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Muon"])
def test_flames_own_optimizers_refuse_options_before_launch(tmp_path, name):
    argv = tiny_job(tmp_path, optimizer__name=name, optimizer__options__nesterov=True)
    with pytest.raises(UserError, match=f"optimizer.options.nesterov .* {name}"):
        plan_run(load_config(argv), 1)


def test_a_stage_may_change_an_option_but_add_none(tmp_path, plug_in):
    plug_in(READERS["all"])
    (recipe := tmp_path / "job.toml").write_text(
        '[optimizer]\nname = "SGD"\noptions = { momentum = 0.5, nesterov = true }\n'
        '[[stages]]\nname = "a"\nsteps = 2\n[[stages]]\nname = "b"\nsteps = 2\n'
    )
    argv = tiny_job(tmp_path, training__steps=None, job__config_file=recipe)
    with pytest.raises(UserError, match="dampening first appears"):
        plan_run(load_config([*argv, "--stages.b.optimizer.options.dampening=0.1"]), 1)
    recipe.write_text(to_toml(load_config([*argv, "--stages.b.optimizer.options.momentum=0.9"])))
    jobs = stage_configs(load_config([f"--job.config_file={recipe}"]))
    assert [job.optimizer.options for job in jobs] == [
        {"momentum": momentum, "nesterov": True} for momentum in (0.5, 0.9)
    ]
