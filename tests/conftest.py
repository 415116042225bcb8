import os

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


def pytest_collection_modifyitems(items):
    wanting_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if not wanting_gpu:
        return
    import torch

    if not torch.cuda.is_available():
        for item in wanting_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
