import os
import sys

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker, and OpenMP's threads spin while they wait for one that is busy.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def streamed():
    from tests.data.corpus import scaled_down

    with scaled_down():
        yield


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


def pytest_collection_modifyitems(items):
    wanting_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not wanting_gpu:
        return
    import torch

    if not torch.cuda.is_available():
        for item in wanting_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
