import os
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.jobs import assert_same_curve, flags, run_tiny, tiny_job

TRAIN = Path(__file__).parents[2] / "train.sh"


def train_on_four_ranks(argv, log_rank):
    environment = os.environ | {"NGPU": "4", "LOG_RANK": str(log_rank)}
    done = subprocess.run(["bash", TRAIN, *argv], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.exhaustive
def test_a_run_saved_under_tensor_and_pipeline_goes_on_under_shards_and_context(tmp_path):
    alone, moved = (tiny_job(tmp_path / n, "qwen3-tied", training__varlen=True) for n in "ab")
    assert run_tiny(alone) == 0
    first = flags(
        training__tensor_parallel_degree=2,
        experimental__pipeline_parallel_degree=2,
        training__stop_at_step=4,
    )
    # Rank 1 holds the first stage, which computes no loss.
    assert "loss" in train_on_four_ranks(moved + first, log_rank=1)
    train_on_four_ranks(moved + flags(experimental__context_parallel_degree=2), log_rank=0)

    assert_same_curve(tmp_path / "b/run", tmp_path / "a/run")
    ids = torch.arange(48)[None]
    models = (AutoModelForCausalLM.from_pretrained(tmp_path / name / "run") for name in "ab")
    torch.testing.assert_close(*(model(ids).logits for model in models), atol=1e-4, rtol=0)
