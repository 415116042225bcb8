import os
from dataclasses import replace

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
        return settings_for_this_start(REWIND, tmp_path, 0)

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


def test_on_a_store_a_restart_needs_no_disk(tmp_path, monkeypatch):
    store = tmp_path / "store"
    rewind = replace(REWIND, folder=f"file://{store}/checkpoint")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    save(store, 20, when=1)
    assert settings_for_this_start(rewind, tmp_path / "a", 0) == rewind
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert settings_for_this_start(rewind, tmp_path / "b", 0) == rewind
    (store / "checkpoint/step-20" / MANIFEST).write_text('{"saved": "again"}')
    assert settings_for_this_start(rewind, tmp_path / "c", 0).load_step == -1
