import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from flame.config.loading import load_config
from flame.engine.build import build_task
from flame.errors import UserError
from flame.models.libraries import without_idle_fla
from flame.models.roles.parts import decoder_blocks
from tests.models.shrink import tiny_fields
from tests.models.sweep import TYPES
from tests.support.jobs import TINY, tiny_job
from tests.support.marks import in_ci

DOCS = Path(__file__).parents[3] / "docs/scaling.md"
SCALED = {"scaling__base_width": 16, "scaling__base_depth": 1}


def planned(folder, fields, **settings):
    model = build_task(load_config(tiny_job(folder, fields, **settings))).model
    return model.config, model._scaling


@torch.no_grad()
def assert_folds_hold(config, scaling):
    """On a stock model, scaling the outputs scales each branch, and scaling the head the logits."""
    torch.manual_seed(0)
    with without_idle_fla():
        model = AutoModelForCausalLM.from_config(config).float().eval()
    for parameter in model.parameters():
        parameter += 0.02 * torch.randn_like(parameter)
    first, seen = {name: p.clone() for name, p in model.named_parameters()}, []
    head = model.get_output_embeddings()

    def note_change(_, args, kwargs, result):
        seen.append((result if torch.is_tensor(result) else result[0]) - seen.pop())

    for block in map(model.get_submodule, decoder_blocks(model)):
        block.register_forward_pre_hook(
            lambda _, args, kwargs: seen.append([*args, *kwargs.values()][0].clone()),
            with_kwargs=True,
        )
        block.register_forward_hook(note_change, with_kwargs=True)
    head.register_forward_hook(lambda _, args, result: seen.append(args[0] @ head.weight.T))

    def run(role, m):
        for name, parameter in model.named_parameters():
            origin, times = scaling.initial[name].origin, m ** (role in scaling.scales[name].roles)
            parameter.copy_(origin + times * (first[name] - origin))
        seen.clear()
        model(torch.arange(3, 43)[None], use_cache=False)
        return torch.cat([change.flatten() for change in seen[:-1]]), seen[-1]

    # So small that one branch barely changes what the next one reads.
    once, twice = run("output", 2**-12)[0], run("output", 2**-11)[0]
    # A quantile, since a router's near tie may fall the other way for a token.
    assert (twice - 2 * once).abs().quantile(0.9) < 0.05 * twice.abs().quantile(0.9)
    torch.testing.assert_close(run("head", 1 / 4)[1] * 4, run("head", 1)[1], rtol=0, atol=1e-4)


def refused_in_docs():
    """The types that docs/scaling.md lists as taking no base_depth."""
    return set(
        re.findall(r"`([\w-]+)`", DOCS.read_text().split("take no `base_depth`")[1].split("##")[0])
    )


@pytest.mark.parametrize("model_type", in_ci(TYPES, "qwen3", "olmo2", "gpt_oss"))
def test_each_stock_type_is_proven_or_documented_as_refused(tmp_path, model_type):
    if (fields := tiny_fields(model_type)) is None:
        pytest.skip("no tiny model of it runs")
    if model_type in refused_in_docs():
        with pytest.raises(UserError, match=r"cannot take scaling\.base_depth"):
            planned(tmp_path, fields, scaling__base_depth=1)
    else:
        assert_folds_hold(*planned(tmp_path, fields, **SCALED))


def test_weights_that_only_act_on_a_branchs_result_are_no_outputs(tmp_path):
    _, scaling = planned(tmp_path, tiny_fields("inkling_text"), scaling__base_depth=1)
    outputs = {name for name, scale in scaling.scales.items() if "output" in scale.roles}
    assert {name.rpartition("_")[2] for name in outputs} <= {"proj", "proj.weight"}


def test_a_router_that_also_scores_shared_experts_is_a_router(tmp_path):
    _, scaling = planned(tmp_path, tiny_fields("inkling_text"), optimizer__router_lr_scale=2)
    roles = {scale.roles for name, scale in scaling.scales.items() if name.endswith(".gate.weight")}
    assert roles == {("router",)}


@pytest.mark.parametrize(
    ("fields", "key", "reason"),
    [
        ({"model_type": "openai-gpt"}, "scaling.base_depth", "is not its input plus branches"),
        ({"model_type": "minicpm3"}, "scaling.base_depth", "already scale their branches"),
        ({"model_type": "minicpm3"}, "scaling.base_width", "multiplies its logits by 4"),
        ({"model_type": "olmo", "tie_word_embeddings": True}, "scaling.base_width", "no norm with"),
        ({"model_type": "llama4_text"}, "init.hidden_gain", "which side of .*gate_up_proj"),
    ],
)
def test_a_role_that_cannot_be_found_is_refused(tmp_path, fields, key, reason):
    with pytest.raises(UserError, match=f"cannot take {key}: .*{reason}"):
        planned(tmp_path, tiny_fields(fields["model_type"]) | fields, **{key: 1})


def test_only_what_is_asked_for_must_be_found(tmp_path):
    fields = TINY | {"model_type": "olmo", "tie_word_embeddings": True}
    _, scaling = planned(tmp_path, fields, scaling__base_depth=2, scaling__base_width=64)
    assert scaling.initial["model.layers.3.mlp.down_proj.weight"].factor == 1 / 2
