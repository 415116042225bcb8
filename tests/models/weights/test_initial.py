import math

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig, PreTrainedModel

from flame.errors import UserError
from flame.models.build import block_names, build_on_meta, matrices_on_meta, stored_tensors
from flame.models.weights.initial import initial_weights
from tests.support.jobs import MODELS

CPU = torch.device("cpu")
SMALL = {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
SPECIAL_IDS = {"bos_token_id": 256, "eos_token_id": 256, "pad_token_id": None}
OTHERS = {
    "gpt2": SMALL,
    "gpt_neox": SMALL | {"intermediate_size": 128},
    "gemma2": SMALL | {"intermediate_size": 128, "head_dim": 16},
    "mixtral": SMALL | {"intermediate_size": 32, "num_key_value_heads": 2},
    "mamba2": {"vocab_size": 257, "hidden_size": 64, "num_hidden_layers": 2, "n_groups": 1}
    | {"num_heads": 64, "head_dim": 2},
}
EVERY = MODELS | {name: f | SPECIAL_IDS | {"model_type": name} for name, f in OTHERS.items()}


def weights_of(fields, seed=0, wanted=None):
    blueprint = build_on_meta(AutoConfig.for_model(**fields), seed=seed)
    return dict(initial_weights(blueprint, wanted or stored_tensors(blueprint), seed, CPU))


@pytest.mark.parametrize("fields", EVERY.values(), ids=EVERY)
def test_each_tensor_has_the_mean_and_spread_that_transformers_gives_it(fields):
    torch.manual_seed(1)
    stock = dict(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**fields)).named_parameters()
    )
    found = weights_of(fields)
    assert found.keys() == stock.keys()
    for name, expected in stock.items():
        # Six standard errors of a difference between two samples; nothing for a constant.
        margin = 6 * expected.std().item() * math.sqrt(2 / expected.numel())
        assert abs(found[name].mean() - expected.mean()) <= margin, name
        assert abs(found[name].std() - expected.std()) <= margin, name


def test_a_tensor_depends_on_the_seed_and_its_name_alone():
    name = "model.layers.1.mlp.up_proj.weight"
    whole = weights_of(MODELS["llama"])
    alone = weights_of(MODELS["llama"] | {"num_hidden_layers": 2}, wanted=[name])
    assert alone.keys() == {name}
    assert torch.equal(alone[name], whole[name])
    assert not torch.equal(whole[name], whole[name.replace("1", "2")])
    assert not torch.equal(whole[name], whole[name.replace("up", "gate")])
    assert not torch.equal(whole[name], weights_of(MODELS["llama"], seed=1)[name])


def test_a_large_model_is_built_without_its_matrices():
    model = build_on_meta(AutoConfig.for_model("llama", num_hidden_layers=2))
    assert sum(p.numel() for p in model.parameters() if not p.is_meta) == 5 * 4096
    assert block_names(model) == ["model.layers.0", "model.layers.1"]


class Forgetful(PreTrainedModel):
    def __init__(self, extra_device="cpu"):
        super().__init__(PretrainedConfig())
        self.decay = nn.Parameter(torch.arange(4.0))
        self.extra = nn.Parameter(torch.zeros(2, device=extra_device))
        self.linear = nn.Linear(100, 100, device="meta")

    def _init_weights(self, module):
        if isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)


def test_what_the_rule_leaves_to_the_constructor_is_kept():
    found = dict(initial_weights(Forgetful(), stored_tensors(Forgetful()), 0, CPU))
    assert found["decay"].tolist() == [0, 1, 2, 3]
    assert found["linear.weight"].abs().max() == pytest.approx(0.1, rel=0.01)
    assert not found["linear.bias"].any()


def test_a_parameter_that_nothing_sets_is_refused():
    with pytest.raises(UserError, match="gives extra no value"):
        dict(initial_weights(Forgetful("meta"), ["extra"], 0, CPU))


class SelfMadeBlock(nn.Module):
    def __init__(self, index, *, kind):
        super().__init__()
        self.ruled, own = nn.Linear(50, 50), nn.Linear(50, 50, bias=False)
        nn.init.orthogonal_(own.weight, gain=index + 1)
        own._is_hf_initialized, own.is_ruled = kind == "marked", kind == "marked"
        self.own = own
        if kind == "unset":
            self.unset = nn.Parameter(torch.empty(2**20 + 1))


class SelfMade(PreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList(SelfMadeBlock(index, kind=config.kind) for index in range(3))
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, nn.Linear) and getattr(module, "is_ruled", True):
            nn.init.ones_(module.weight)


def self_made_weights(kind, seed=0, wanted=None):
    with matrices_on_meta():
        blueprint = SelfMade(PretrainedConfig(kind=kind))
    return dict(initial_weights(blueprint, wanted or stored_tensors(blueprint), seed, CPU))


@pytest.mark.parametrize("kind", ["marked", "passed over"])
def test_a_matrix_that_a_blocks_constructor_sets_has_its_values(kind):
    name = "layers.2.own.weight"
    found = self_made_weights(kind)
    torch.testing.assert_close(found[name] @ found[name].T, 9 * torch.eye(50), atol=1e-4, rtol=0)
    assert found["layers.2.ruled.weight"].eq(1).all()
    assert torch.equal(self_made_weights(kind, wanted=[name])[name], found[name])
    assert not torch.equal(self_made_weights(kind, seed=1)[name], found[name])
    assert not torch.allclose(3 * found["layers.0.own.weight"], found[name], atol=1e-3)
    assert not torch.are_deterministic_algorithms_enabled()


def test_what_a_blocks_constructor_leaves_empty_is_refused():
    with pytest.raises(UserError, match=r"gives layers\.0\.unset no value"):
        self_made_weights("unset")


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_that_no_host_could_hold_are_built_without_storage(name):
    sizes = {"hidden_size": 4096, "intermediate_size": 2**20, "num_local_experts": 1024}
    model = build_on_meta(AutoConfig.for_model(name, num_hidden_layers=1, **sizes))
    assert model.model.layers[0].mlp.experts.down_proj.numel() == 2**42


def test_such_experts_get_the_values_that_allocated_ones_do(monkeypatch):
    allocated = weights_of(EVERY["mixtral"])
    monkeypatch.setattr("flame.models.build.LARGEST_ALLOCATED_STACK", 0)
    torch.testing.assert_close(weights_of(EVERY["mixtral"]), allocated, rtol=0, atol=0)
