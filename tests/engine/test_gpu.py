"""The path that only a GPU takes: NCCL, bfloat16, flex attention, compiled blocks and loss."""

import pytest
import torch

from flame.config.loading import load_config
from flame.tools.verify.rank import verify_job
from flame.tools.verify.verdict import render
from tests.support.jobs import TINY, curve, run_tiny, tiny_job
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.gpu

MODEL = TINY | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
FAST = {"training__compile": True, "training__seq_len": 512}


def checks_of(argv):
    return verify_job(load_config(argv))


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (1, {"training__varlen": True, "activation_checkpoint__mode": "full"}),
        (1, {"training__enable_cpu_offload": True, "activation_offload__mode": "full"}),
        (1, {"model__converters": "float8", "float8__recipe_name": "rowwise"}),
        (1, {"training__varlen": True, "model__attention": "flash"}),
        (1, {"training__varlen": True, "model__attention": "flex-tuned"}),
        (2, {}),
        (2, {"parallelism__tensor_parallel_degree": 2}),
        (2, {"parallelism__context_parallel_degree": 2, "training__varlen": True}),
        (2, {"parallelism__pipeline_parallel_degree": 2}),
        (2, {"model__converters": "float8", "float8__enable_fsdp_float8_all_gather": True}),
        (
            2,
            {
                "training__tensor_parallel_degree": 2,
                "experimental__enable_async_tensor_parallel": True,
            },
        ),
        (
            2,
            {
                "experimental__context_parallel_degree": 2,
                "experimental__context_parallel_rotate_method": "ulysses",
            },
        ),
        (
            3,
            {
                "experimental__pipeline_parallel_degree": 3,
                "experimental__pipeline_parallel_schedule": "GPipe",
                "model__overrides__tie_word_embeddings": True,
            },
        ),
    ],
    ids=str,
)
def test_the_fast_path_passes_verify(tmp_path, ranks, settings):
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    if "model__converters" in settings and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8")
    argv = tiny_job(tmp_path, MODEL, **FAST, **settings)
    checks = run_ranks(ranks, checks_of, argv, init_group=False, on_gpu=True)[0]
    assert all(check.passed for check in checks), render(checks)


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_a_deterministic_run_resumes_exactly(tmp_path, optimizer):
    settings = FAST | {"training__deterministic": True, "optimizer__name": optimizer}
    whole, broken = (tiny_job(tmp_path / name, MODEL, **settings) for name in "ab")
    for argv in (whole, [*broken, "--training.stop_at_step=4"], broken):
        assert run_tiny(argv, on_gpu=True) == 0
    assert curve(tmp_path / "b/run") == curve(tmp_path / "a/run")
