import os

import pytest

from flame.checkpoint.manifest import MANIFEST
from flame.config.checkpoint import CheckpointConfig
from flame.launch.restart import settings_for_this_start

REWIND = CheckpointConfig(load_step=10, exclude_from_loading=("optimizer",))
CARRY_ON = CheckpointConfig()


def save(run, step, when):
    folder = run / "checkpoint" / f"step-{step}"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MANIFEST).write_text("{}")
    os.utime(folder / MANIFEST, (when, when))


@pytest.fixture(
    params=[
        ("FLAME_LAUNCH", "FLAME_RESTART_COUNT"),
        ("SLURM_JOB_ID", "SLURM_RESTART_COUNT"),
        ("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"),
    ]
)
def settings(request, monkeypatch, tmp_path):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    save(tmp_path, 10, when=1)
    save(tmp_path, 20, when=2)

    def settings(launch, restarts):
        monkeypatch.setenv(request.param[0], launch)
        monkeypatch.setenv(request.param[1], str(restarts))
        answers = {settings_for_this_start(REWIND, tmp_path, rank) for rank in (1, 0, 2)}
        assert len(answers) == 1
        return answers.pop()

    return settings


def test_a_rewind_holds_until_the_run_has_saved(settings, tmp_path):
    assert settings("a", 0) == REWIND
    assert settings("a", 1) == REWIND
    save(tmp_path, 20, when=3)
    assert settings("a", 2) == CARRY_ON


@pytest.mark.parametrize("restarts", [0, 1])
def test_a_new_launch_rewinds_again(settings, tmp_path, restarts):
    settings("a", 0)
    save(tmp_path, 30, when=3)
    assert settings("b", restarts) == REWIND
