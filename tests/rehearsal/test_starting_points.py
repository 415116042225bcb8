"""Runs from an upcycled model and from quantized weights, on the null GPU."""

import pytest

from tests.rehearsal.support import MODEL, job
from tests.support.marks import exhaustive
from tests.support.quantized import GPT_OSS, QWEN, publish
from tests.tools.upcycle.test_command import save_dense, upcycle

pytestmark = pytest.mark.rehearsal

SMALL = MODEL | {"num_hidden_layers": 1}


@pytest.mark.exhaustive
def test_an_upcycled_model_never_waits(tmp_path, rehearse):
    save_dense(tmp_path, ("llama", SMALL))
    argv = job(tmp_path, model__pretrained=upcycle(tmp_path), model__config=None)
    assert rehearse(argv).faults() == []


@pytest.mark.parametrize(
    "fields", [QWEN | SMALL, exhaustive(GPT_OSS | {"head_dim": 64})], ids=["fp8", "mxfp4"]
)
def test_a_start_from_quantized_weights_never_waits(tmp_path, rehearse, fields):
    publish(tmp_path / "base", fields | {"max_position_embeddings": 256})
    argv = job(tmp_path, model__pretrained=tmp_path / "base", model__config=None)
    assert rehearse(argv).faults() == []
