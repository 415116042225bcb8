"""Derived families and mixtures of experts on the null GPU."""

import pytest

from tests.rehearsal.support import CONTEXT, FLOAT8, MODEL, PACKED, PIPELINE, TENSOR, TRACED, job
from tests.support.marks import exhaustive

pytestmark = pytest.mark.rehearsal

SMALL = MODEL | {"num_hidden_layers": 2}
WINDOWS = {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]}
MIXTURE = SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "gemma2": SMALL | WINDOWS,
    "phi3": SMALL | {"pad_token_id": None},
    "qwen3_moe": MIXTURE,
    "gpt_oss": MIXTURE | WINDOWS | {"num_local_experts": 4},
}


def unexpected(found):
    """A tensor-parallel block is entered from outside of compiled code."""
    return [fault for fault in found.faults() if "torch.compiler.disable" not in fault]


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        exhaustive("gemma2", 4, PACKED | TENSOR | CONTEXT),
        ("qwen3_moe", 1, {}),
        ("phi3", 4, TENSOR | PIPELINE | TRACED),
        exhaustive("gpt_oss", 1, PACKED),
        exhaustive("qwen3_moe", 1, {"training__compile": True}),
    ],
)
def test_a_steady_step_never_waits(tmp_path, rehearse, name, ranks, settings):
    found = rehearse(job(tmp_path, MODELS[name] | {"model_type": name}, **settings), ranks)
    assert unexpected(found) == []
    assert any(line.startswith("Proven in") for line in found.log) == (ranks > 1)


@pytest.mark.exhaustive
def test_experts_take_float8(tmp_path, rehearse):
    found = rehearse(job(tmp_path, MIXTURE | {"model_type": "qwen3_moe"}, **FLOAT8))
    assert unexpected(found) == []
    assert any("used in the experts too" in line for line in found.log), found.log
