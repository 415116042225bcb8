import pytest

from tests.data.corpus import scaled_down


@pytest.fixture
def streamed():
    with scaled_down():
        yield


@pytest.fixture(params=["indexed", "streamed"])
def either_path(request):
    """Small sources are indexed and large ones streamed. Runs a test both ways."""
    if request.param == "streamed":
        request.getfixturevalue("streamed")
    return request.param
