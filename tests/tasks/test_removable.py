"""Text needs nothing of the other tasks."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A sample for CI. The exhaustive run takes every default test that is not of those two tasks.
SAMPLE = [
    "tests/cli/test_data.py",
    "tests/checkpoint/test_engine.py::test_a_version_1_checkpoint_resumes",
]
# These go through the whole manual or every shipped recipe, or name those tasks or their keys.
OF_ALL_TASKS = [
    "tests/test_manual.py",
    "tests/config/test_shipped_recipes.py::test_every_shipped_file",
    "tests/config/test_shipped_recipes.py::test_the_manual",
    "tests/checkpoint/test_history.py::test_every_key_that_the_history_leaves_out_exists",
    "tests/config/test_loading.py::test_only_a_near_key_of_the_jobs_task_is_suggested[flow",
    "tests/engine/test_plan_flops.py::test_it_is_refused_by_name",
    "tests/engine/test_released_runs.py::test_a_released_run_ends_as_it_would_have[run/job.toml",
    "tests/models/test_scaling.py::test_a_key_that_cannot_take_effect_is_refused_before_launch",
    "tests/tasks/text/test_mtp.py::test_refusals_before_launch",
]


@pytest.mark.parametrize(
    "tests",
    [
        pytest.param(SAMPLE, marks=pytest.mark.slow, id="sample"),
        pytest.param(
            ["tests", *(f"--deselect={name}" for name in OF_ALL_TASKS)],
            marks=pytest.mark.exhaustive,
            id="all",
        ),
    ],
)
def test_the_text_tests_pass_without_vision_and_video(tmp_path, tests):
    copy = shutil.copytree(
        ROOT, tmp_path / "copy", ignore=shutil.ignore_patterns(".*venv*", ".git", "exp")
    )
    for task in ("vision", "video"):
        shutil.rmtree(copy / "flame" / "tasks" / task)
        shutil.rmtree(copy / "tests" / "tasks" / task)
    command = [sys.executable, "-m", "pytest", "-q", "-n2", "--dist=loadfile", *tests]
    subprocess.run(command, cwd=copy, env=os.environ | {"PYTHONPATH": str(copy)}, check=True)
