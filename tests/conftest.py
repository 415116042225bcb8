import os
import sys
import threading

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
def bucket(monkeypatch):
    """moto on loopback, behind a switch that answers some reads with an S3 error."""
    import boto3
    import s3fs
    from moto.backends import get_backend
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)
    faults = {"next": lambda path: None}

    def application(environ, start_response):
        if environ["REQUEST_METHOD"] == "GET" and (status := faults["next"](environ["PATH_INFO"])):
            start_response(f"{status} Fault", [("Content-Type", "application/xml")])
            return [b"<Error><Code>Injected</Code><Message>on purpose</Message></Error>"]
        return moto(environ, start_response)

    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_MAX_ATTEMPTS": "1",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="corpus")
    yield client, faults
    s3fs.S3FileSystem.clear_instance_cache()
    server.shutdown()
    get_backend("s3").reset()  # It is the process's, and would outlast the server.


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
