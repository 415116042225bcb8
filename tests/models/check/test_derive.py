"""What is derived from a model does not depend on the random numbers of the process that asks."""

import copy

import torch
from transformers import AutoConfig

from flame.models.build import build_on_meta
from flame.models.check.derive import CPU, derive_family
from flame.models.check.probes import own_randomness
from tests.support.jobs import TINY


def test_probes_draw_the_same_numbers_in_any_process_and_use_up_none_of_the_jobs():
    drawn = []
    for seed in (5, 6):
        before = torch.manual_seed(seed).get_state()
        with own_randomness(CPU):
            drawn.append(torch.rand(8))
        assert torch.get_rng_state().equal(before)
    assert drawn[0].equal(drawn[1])


def test_an_mlp_splits_by_column_though_its_relus_see_much_the_same_at_each_token():
    """One that stays shut passes no gradient, and so looks as if no head depended on it."""

    def averaged(_, args):
        return args[0].mean(1, keepdim=True).expand_as(args[0])

    def build(config, attention):
        model = build_on_meta(copy.deepcopy(config), attn_implementation=attention)
        for block in model.model.layers:
            block.mlp.register_forward_pre_hook(averaged)
        return model

    config = AutoConfig.for_model(**TINY | {"model_type": "arcee", "hidden_act": "relu2"})
    family = derive_family(build, config, tensor_degree=2)
    assert "tensor" not in family.faults
    cuts = family.kinds[0].mixers[-1].cuts
    dimensions = {name: cut.dimension for name, cut in cuts.items()}
    assert dimensions == {"mlp.up_proj.weight": 0, "mlp.down_proj.weight": 1}
