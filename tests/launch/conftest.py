import json
import sys
from contextlib import closing

import pytest

from tests.launch.support import ROOT, STEPS, Command, results, write_tiny_job


@pytest.fixture
def start(tmp_path):
    """Starts a command in the test's folder, and ends it with the test."""
    commands = []

    def start(*words, cwd=tmp_path, **variables):
        commands.append(Command(words, cwd, **variables))
        return commands[-1]

    yield start
    for command in commands:
        command.close()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "my run"


@pytest.fixture
def launch(start, run):
    """Starts a launcher of stand-in ranks. Each of `plays` is a rank's, with a word an attempt."""

    def launch(*plays, flags=(), **variables):
        variables = {"NGPU": len(plays) // variables.get("NNODE", 1)} | variables
        words = [sys.executable, "-m", "tests.launch.stand_in", "--job.dump_folder", run, *flags]
        return start(*words, PLAYS=json.dumps([play.split() for play in plays]), **variables)

    return launch


@pytest.fixture
def job(tmp_path):
    return write_tiny_job(tmp_path)


@pytest.fixture
def train(start, job, run):
    """Starts train.sh on a tiny job, from outside the checkout."""

    def train(*flags, **variables):
        words = ["bash", ROOT / "train.sh", *job, "--job.dump_folder", run.name, *flags]
        return start(*words, **{"NGPU": 2, "OMP_NUM_THREADS": 1} | variables)

    return train


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """The results of the tiny job on two ranks, with no interruption."""
    folder = tmp_path_factory.mktemp("unbroken")
    words = ["bash", ROOT / "train.sh", *write_tiny_job(folder)]
    with closing(Command(words, folder, NGPU=2, OMP_NUM_THREADS=1)) as command:
        command.expect(0)
    metrics, weights = results(folder / "exp/my job")
    assert [line[0] for line in metrics] == list(range(1, STEPS + 1))
    return metrics, weights
