import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker, and OpenMP's threads spin while they wait for one that is busy.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True, scope="session")
def away_from_the_checkouts_runs(tmp_path_factory):
    """Work in a folder of links to all of the checkout but exp/, where a developer's runs are.

    A job's folder is exp/NAME by default, and even the checks before launch read it. So a test
    that enters the checkout itself, or starts a process there, fails.
    """
    links = tmp_path_factory.mktemp("checkout")
    for entry in ROOT.iterdir():
        if entry.name != "exp" and not entry.name.startswith("."):
            (links / entry.name).symlink_to(entry)
    chdir, start = os.chdir, subprocess.Popen.__init__

    def outside(folder):
        if folder is not None and Path(folder).resolve() == ROOT:
            pytest.fail("Stay in the working directory: it has the checkout's files, but no exp/.")
        return folder

    def start_outside(*args, cwd=None, **options):
        start(*args, cwd=outside(cwd), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(links)
        patch.setattr(os, "chdir", lambda path: chdir(outside(path)))
        patch.setattr(subprocess.Popen, "__init__", start_outside)
        yield


@pytest.fixture
def streamed():
    from tests.data.corpus import scaled_down

    with scaled_down():
        yield


@pytest.fixture
def unsampled(monkeypatch):
    """Leaves a source's faults to the stream, as if its sample had missed them."""
    monkeypatch.setattr("flame.data.stream.faults._sample", lambda *_: ([], 0))


@pytest.fixture(params=["indexed", "streamed"])
def either_path(request):
    """Small sources are indexed and large ones streamed. Runs a test both ways."""
    if request.param == "streamed":
        request.getfixturevalue("streamed")
    return request.param


@pytest.fixture
def s3(monkeypatch):
    """An S3 server with the bucket `corpus`, which this process and its ranks are pointed at."""
    import s3fs

    from tests.support.s3 import serve_s3

    with serve_s3("corpus") as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        yield server
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(s3):
    """The same, with a switch that answers some reads with a status."""
    faults = {"next": lambda path: None}
    s3.fault = lambda method, path: faults["next"](path) if method == "GET" else None
    return s3.client, faults


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Importing a plug-in adds its folder, which later tests' ranks would inherit."""
    monkeypatch.setattr(sys, "path", sys.path[:])


@pytest.fixture(autouse=True)
def same_random_numbers():
    """torch seeds itself anew in each process, and earlier tests move its generator on."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Undo what an earlier test's import of fla did to stock types, such as mamba2.

    It is a hook, and no fixture, so that it comes before a module's fixtures too.
    """
    if "fla" in sys.modules:
        from transformers import CONFIG_MAPPING

        from flame.families.fla import SHARED_TYPES

        for model_type in SHARED_TYPES:
            CONFIG_MAPPING._extra_content.pop(model_type, None)


def pytest_collection_modifyitems(items):
    wanting_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not wanting_gpu:
        return
    import torch

    if not torch.cuda.is_available():
        for item in wanting_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
