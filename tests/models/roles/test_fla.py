import pytest

from tests.models.fla_ranks import MARKS, on_a_rank
from tests.models.fla_types import TYPES
from tests.models.roles.test_probes import SCALED, planned

pytestmark = [*MARKS, pytest.mark.exhaustive]


def _folded(folder, name):
    fields = TYPES[name] | {"tie_word_embeddings": True}
    scales = planned(folder, fields, model__library="fla", **SCALED)[1].scales
    return {name for name, scale in scales.items() if {"output", "head"} & set(scale.roles)}


@pytest.mark.parametrize("name", ["gla", "hgrn"])
def test_a_described_and_a_probed_model_have_their_roles(tmp_path, name):
    ends = ("attn.o_proj", "mlp.down_proj")
    outputs = {f"model.layers.{index}.{end}.weight" for index in range(2) for end in ends}
    assert on_a_rank(_folded, tmp_path, name) == outputs | {"model.norm.weight"}
