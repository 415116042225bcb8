import os

import pytest

from flame.errors import UserError
from flame.launch.cluster import Cluster, visible_gpus
from tests.launch.support import LAUNCH_VARIABLES


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith((*LAUNCH_VARIABLES, "CUDA_VISIBLE")):
            monkeypatch.delenv(name)
    lines = [f"GPU {n}: NVIDIA H100 (UUID: GPU-{n})\n  MIG 1g.10gb Device 0:" for n in range(4)]
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '" + "\n".join(lines) + "'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.parametrize(
    ("visible", "count"),
    [(None, 4), ("", 0), ("-1", 0), ("1,3", 2), ("0,7,1", 1), ("GPU-2,GPU-3", 2)],
)
def test_gpus_are_counted_as_cuda_counts_them(monkeypatch, visible, count):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible_gpus() == count
    assert Cluster.from_environment().world_size == (count or 1)


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"NGPU": "two"}, "NGPU is 'two'"),
        ({"NGPU": "0"}, "NGPU is '0'"),
        ({"NGPU": "100000"}, "from 1 to 256"),
        ({"NNODE": "-1"}, "NNODE is '-1'"),
        ({"NNODE": "2"}, "MASTER_ADDR is not set"),
        ({"NNODE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "0"}, "cannot know"),
        ({"NNODE": "2", "MASTER_ADDR": "localhost", "NODE_RANK": "2"}, "from 0 to 1"),
        ({"MASTER_PORT": "70000"}, "MASTER_PORT is '70000'"),
        ({"LOG_RANK": "4"}, "0 to 3"),
        ({"LOG_RANK": "all"}, "LOG_RANK is 'all'"),
    ],
)
def test_bad_variables_are_named(monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=words):
        Cluster.from_environment()
