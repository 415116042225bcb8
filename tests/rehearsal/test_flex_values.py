"""The one place where the null GPU has values: Triton's interpreter runs the kernels."""

import json

import pytest

from tests.null_gpu.server import RUN
from tests.rehearsal.support import shell

pytestmark = [pytest.mark.rehearsal, pytest.mark.exhaustive]


@pytest.mark.parametrize("case", ["packed", "split-window"])
def test_inductors_flex_kernels_equal_attention_under_a_dense_mask(tmp_path, case):
    caches = [f"{name}_CACHE_DIR={tmp_path}" for name in ("TORCHINDUCTOR", "TRITON")]
    program = ["python", "-m", "tests.null_gpu.interpreted_flex", case]
    variables = {"TRITON_INTERPRET": 1, "NULL_GPU_MEMORY": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    done = shell(RUN, "env", *caches, *program, **variables)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == pytest.approx([0] * 4, abs=1e-5)
